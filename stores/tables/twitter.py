"""Posts from Twitter API JSON Lines: v1.1 tweets, v2 response pages and flattened v2 tweets."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import parse_qs, urlsplit

from stores.errors import InputError
from stores.tables.files import ARCHIVE, json_records
from stores.tables.markup import unescape
from stores.tables.mentions import URL

Json = dict[str, Any]
# Lines of a stream or a search that carry no tweet.
NOTICES = frozenset(
    ["delete", "limit", "scrub_geo", "status_withheld", "user_withheld", "disconnect", "warning", "meta", "errors"]
)
# Twitter's handles hold no dot or hyphen, so "@bob.Thanks" mentions bob.
HANDLE = re.compile(r"(?<![A-Za-z0-9_])[@＠]([A-Za-z0-9_]+)")
LEADING_HANDLES = re.compile(r"(?:\s*@[A-Za-z0-9_]+)*")
WITHHELD_TEXT = re.compile("has been withheld|account is temporarily unavailable")
PICTURE_NAMES = (
    "Each picture is looked for under the file name in its URL, such as AbC.jpg, and not under its tweet's id. "
    'gallery-dl gives those names with --filename "{filename}.{extension}".'
)
# Why a tweet is left out.
RETWEET = "retweets"
TRUNCATED = "truncated tweets, whose text and mentions are incomplete (request them with tweet_mode=extended)"
WITHHELD = "tweets that are withheld, or whose author is withheld or not named"
EDITED = "earlier versions of edited tweets"

log = logging.getLogger("pool5")


@dataclass
class Tweet:
    """What either version of the API says of a tweet."""

    id: str
    original_id: str  # the same for all versions of an edited tweet
    author: str | None
    text: str
    created_at: str | None
    mentions: list[str] | None  # None if the API was not asked for them
    picture_urls: list[str | None]
    typed_from: int  # the offset at which the handles that a reply was given end
    fault: str | None  # why it is left out

    def row(self) -> Json:
        given, typed = (_handles(part) for part in (self.text[: self.typed_from], self.text[self.typed_from :]))
        mentions = typed if self.mentions is None else [user.lower() for user in self.mentions]
        return {
            "post_id": self.id,
            "author": self.author,
            "text": unescape(self.text),
            "created_at": self.created_at,
            "image": [_file_name(url) for url in self.picture_urls if url],
            "mentions": [user for user in mentions if user in typed or user not in given],
        }


def read_twitter(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Json]]:
    """Rows of a posts table with their line numbers: each whole tweet once, in its last version."""
    seen: set[str] = set()  # overlapping searches return a tweet again
    newest: dict[str, str] = {}  # by the original's id
    faults: dict[str, str] = {}  # by id
    with TemporaryFile("w+") as spool:  # an edit can come any number of lines after the tweet that it replaces
        for line, tweet in _read_tweets(path, encoding):
            if tweet.fault:
                faults[tweet.id] = tweet.fault
            elif tweet.id not in seen:
                seen.add(tweet.id)
                newest[tweet.original_id] = max(tweet.id, newest.get(tweet.original_id, ""), key=_age)
                spool.write(json.dumps([line, tweet.original_id, tweet.row()]) + "\n")
        skipped = Counter(fault for name, fault in faults.items() if name not in seen)
        skipped[EDITED] = len(seen) - len(newest)
        _report(path, skipped, kept=len(newest))
        spool.seek(0)
        for line, original_id, row in map(json.loads, spool):
            if row["post_id"] == newest[original_id]:
                yield line, row


def _report(path: Path, skipped: Counter[str], kept: int) -> None:
    counts = "; ".join(f"{count:,} {fault}" for fault, count in skipped.items() if count)
    if not kept:
        only = f", only {counts}" if counts else ""
        raise InputError(f"{path} holds no posts{only}. Give a file with at least one whole tweet.")
    if counts:
        log.warning(f"Left out of {path}: {counts}.")


def _age(name: str) -> tuple[int, str]:
    """Later tweets have higher ids."""
    return len(name), name


def _read_tweets(path: Path, encoding: str | None) -> Iterator[tuple[int, Tweet]]:
    for line, record in json_records(path, encoding):
        if isinstance(record, dict) and record.keys() == {"tweet"}:
            raise InputError(f"{path} {ARCHIVE}")
        try:
            tweets = list(_tweets(record))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"{path}, line {line}: not a Twitter API v1.1 or v2 tweet with its author's name "
                f"({type(error).__name__}: {error}). Request v2 tweets with expansions=author_id, "
                "or use --format table for a plain table."
            ) from None
        yield from ((line, tweet) for tweet in tweets)


def _tweets(record: Json) -> Iterator[Tweet]:
    tweets = record.get("data", record.get("statuses"))
    if tweets is None:
        tweets = [] if NOTICES & record.keys() and "id" not in record else [record]
    includes = record.get("includes", {})
    users = {user["id"]: user for user in includes.get("users", [])}
    media = {item["media_key"]: item for item in includes.get("media", [])}
    for tweet in tweets if isinstance(tweets, list) else [tweets]:
        if "user" in tweet:
            yield _version_1(tweet)
        elif "author" in tweet:
            yield _version_2(tweet, tweet["author"] or {}, media)
        elif users or "errors" in record:  # the page lists a withheld or suspended user under its errors
            yield _version_2(tweet, users.get(tweet.get("author_id"), {}), media)
        else:
            raise KeyError("includes.users")


def _version_1(tweet: Json) -> Tweet:
    body = tweet.get("extended_tweet") or tweet
    entities = body.get("entities") or {}
    media = (body.get("extended_entities") or entities).get("media", [])
    mentions = entities.get("user_mentions")
    name = tweet.get("id_str") or str(tweet["id"])
    author = (tweet["user"] or {}).get("screen_name")
    text = body["full_text"] if "full_text" in body else body["text"]
    addressee = tweet.get("in_reply_to_screen_name")
    # A tweet that only starts with a handle has an addressee too, but answers no tweet.
    is_reply = tweet.get("in_reply_to_status_id_str") or tweet.get("in_reply_to_status_id", addressee)
    return Tweet(
        id=name,
        original_id=str((tweet.get("edit_history") or {}).get("initial_tweet_id") or name),
        author=author,
        text=text,
        created_at=tweet.get("created_at"),
        mentions=None if mentions is None else [user["screen_name"] for user in mentions if user.get("screen_name")],
        picture_urls=[item.get("media_url_https") or item.get("media_url") for item in media],
        typed_from=_typed_from(body, text, bool(is_reply), addressee),
        fault=_fault(tweet, author, text),
    )


def _version_2(tweet: Json, user: Json, media: Json) -> Tweet:
    body = tweet.get("note_tweet") or tweet
    attachments = tweet.get("attachments") or {}
    items = attachments.get("media") or [media[key] for key in attachments.get("media_keys", []) if key in media]
    mentions = (body.get("entities") or {}).get("mentions")
    name = str(tweet["id"])
    if "referenced_tweets" in tweet:
        is_reply = _refers(tweet, "replied_to")
    elif "conversation_id" in tweet:
        is_reply = str(tweet["conversation_id"]) != name
    else:
        is_reply = bool(tweet.get("in_reply_to_user_id"))
    return Tweet(
        id=name,
        original_id=str((tweet.get("edit_history_tweet_ids") or [name])[0]),
        author=user.get("username"),
        text=body["text"],
        created_at=tweet.get("created_at"),
        mentions=None if mentions is None else [user["username"] for user in mentions if user.get("username")],
        picture_urls=[item.get("url") or item.get("preview_image_url") for item in items],
        typed_from=_typed_from(body, body["text"], is_reply, None),
        fault=_fault(tweet, user.get("username"), body["text"]),
    )


def _typed_from(body: Json, text: str, is_reply: bool, addressee: str | None) -> int:
    """Twitter puts the handles of a conversation in front of a reply. The author did not choose them."""
    shown = body.get("display_text_range")
    if shown and int(shown[0]):
        return int(shown[0])
    leading = LEADING_HANDLES.match(text)
    if not (is_reply and leading):
        return 0
    # Before 2017 they were shown as part of the text, starting with the addressee's.
    if shown and _handles(leading[0])[:1] != [(addressee or "").lower()]:
        return 0
    return leading.end()


def _fault(tweet: Json, author: str | None, text: str) -> str | None:
    if tweet.get("retweeted_status") or _refers(tweet, "retweeted") or text.startswith("RT @"):
        return RETWEET  # its words and mentions were chosen by someone else
    if not author or (WITHHELD_TEXT.search(text) and any(key.startswith("withheld") for key in tweet)):
        return WITHHELD
    if tweet.get("truncated") and not (tweet.get("extended_tweet") or tweet.get("full_text")):
        return TRUNCATED
    return None


def _refers(tweet: Json, how: str) -> bool:
    return any(other["type"] == how for other in tweet.get("referenced_tweets") or [])


def _handles(text: str) -> list[str]:
    return [user.lower() for user in HANDLE.findall(URL.sub(" ", text))]


def _file_name(url: str) -> str:
    """The name that a downloader gives the picture: `AbC.jpg`, also for `AbC?format=jpg`."""
    parts = urlsplit(url)
    name = PurePosixPath(parts.path).name.partition(":")[0]
    formats = parse_qs(parts.query).get("format")
    return f"{name}.{formats[0]}" if formats and "." not in name else name
