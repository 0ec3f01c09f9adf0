"""Finds the tweets in one JSON object from the Twitter API: a v1.1 or v2 tweet, or a page of either."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, urlsplit

from stores.tables.markup import unescape
from stores.tables.mentions import URL

Json = dict[str, Any]

# The keys of the lines of a stream or a search that carry no tweet.
NOTICE_KEYS = frozenset(
    ["delete", "limit", "scrub_geo", "status_withheld", "user_withheld", "disconnect", "warning", "meta", "errors"]
)
# Twitter's handles hold no dot or hyphen, so "@bob.Thanks" mentions bob.
HANDLE = re.compile(r"(?<![A-Za-z0-9_])[@＠]([A-Za-z0-9_]+)")
LEADING_HANDLES = re.compile(r"(?:\s*@[A-Za-z0-9_]+)*")
WITHHELD_TEXT = re.compile("has been withheld|account is temporarily unavailable")

# The reasons for skipping a tweet, as the user is told them.
RETWEET = "retweets"
TRUNCATED = "truncated tweets, whose text and mentions are incomplete (request them with tweet_mode=extended)"
WITHHELD = "tweets that are withheld, or whose author is withheld or not named"
EDITED = "earlier versions of edited tweets"


@dataclass
class Tweet:
    """Holds the fields of a tweet that pool5 reads, from either version of the API."""

    id: str
    original_id: str  # the same for all versions of an edited tweet
    author: str | None
    text: str
    created_at: str | None
    mentions: list[str] | None  # None if the API was not asked for them
    picture_urls: list[str | None]
    reply_prefix_length: int  # Twitter puts a conversation's handles in front of a reply, and the author chose none
    skip_reason: str | None

    def row(self) -> Json:
        """The tweet as a row of a posts table."""
        in_prefix = _handles(self.text[: self.reply_prefix_length])
        typed = _handles(self.text[self.reply_prefix_length :])
        mentions = typed if self.mentions is None else [user.lower() for user in self.mentions]
        return {
            "post_id": self.id,
            "author": self.author,
            "text": unescape(self.text),
            "created_at": self.created_at,
            "image": [_file_name(url) for url in self.picture_urls if url],
            "mentions": [user for user in mentions if user in typed or user not in in_prefix],
        }


def tweets_in(record: Json) -> Iterator[Tweet]:
    includes = record.get("includes", {})
    users = {user["id"]: user for user in includes.get("users", [])}
    media = {item["media_key"]: item for item in includes.get("media", [])}
    for tweet in _tweet_objects(record):
        if "user" in tweet:
            yield _from_version_1(tweet)
        elif "author" in tweet:  # a flattened tweet
            yield _from_version_2(tweet, tweet["author"] or {}, media)
        elif users or "errors" in record:  # the page lists a withheld or suspended user under its errors
            yield _from_version_2(tweet, users.get(tweet.get("author_id"), {}), media)
        else:
            raise KeyError("includes.users")


def _tweet_objects(record: Json) -> list[Json]:
    page = record.get("data", record.get("statuses"))
    if page is not None:
        return page if isinstance(page, list) else [page]
    is_notice = "id" not in record and not NOTICE_KEYS.isdisjoint(record)
    return [] if is_notice else [record]


def _from_version_1(tweet: Json) -> Tweet:
    tweet_id = tweet.get("id_str") or str(tweet["id"])
    edit_history = tweet.get("edit_history") or {}
    author = (tweet["user"] or {}).get("screen_name")
    body = tweet.get("extended_tweet") or tweet
    text = body["full_text"] if "full_text" in body else body["text"]
    entities = body.get("entities") or {}
    media = (body.get("extended_entities") or entities).get("media", [])
    addressee = tweet.get("in_reply_to_screen_name")
    # A tweet that only starts with a handle has an addressee too, but answers no tweet.
    is_reply = bool(tweet.get("in_reply_to_status_id_str") or tweet.get("in_reply_to_status_id", addressee))
    return Tweet(
        id=tweet_id,
        original_id=str(edit_history.get("initial_tweet_id") or tweet_id),
        author=author,
        text=text,
        created_at=tweet.get("created_at"),
        mentions=_user_names(entities.get("user_mentions"), "screen_name"),
        picture_urls=[item.get("media_url_https") or item.get("media_url") for item in media],
        reply_prefix_length=_reply_prefix_length(body, text, is_reply, addressee),
        skip_reason=_skip_reason(tweet, author, text),
    )


def _from_version_2(tweet: Json, user: Json, page_media: Json) -> Tweet:
    tweet_id = str(tweet["id"])
    version_ids = tweet.get("edit_history_tweet_ids") or [tweet_id]
    author = user.get("username")
    body = tweet.get("note_tweet") or tweet
    text = body["text"]
    entities = body.get("entities") or {}
    attachments = tweet.get("attachments") or {}
    media = attachments.get("media")  # a flattened tweet has them itself
    if not media:
        media = [page_media[key] for key in attachments.get("media_keys", []) if key in page_media]
    return Tweet(
        id=tweet_id,
        original_id=str(version_ids[0]),
        author=author,
        text=text,
        created_at=tweet.get("created_at"),
        mentions=_user_names(entities.get("mentions"), "username"),
        picture_urls=[item.get("url") or item.get("preview_image_url") for item in media],
        reply_prefix_length=_reply_prefix_length(body, text, _is_version_2_reply(tweet), addressee=None),
        skip_reason=_skip_reason(tweet, author, text),
    )


def _user_names(users: list[Json] | None, name_key: str) -> list[str] | None:
    if users is None:
        return None
    return [user[name_key] for user in users if user.get(name_key)]


def _is_version_2_reply(tweet: Json) -> bool:
    """Which of these fields a tweet has depends on what was requested."""
    if "referenced_tweets" in tweet:
        return _has_reference(tweet, "replied_to")
    if "conversation_id" in tweet:
        return str(tweet["conversation_id"]) != str(tweet["id"])
    return bool(tweet.get("in_reply_to_user_id"))


def _reply_prefix_length(body: Json, text: str, is_reply: bool, addressee: str | None) -> int:
    displayed_range = body.get("display_text_range")
    displayed_from = int(displayed_range[0]) if displayed_range else 0
    if displayed_from:
        return displayed_from
    leading = LEADING_HANDLES.match(text)
    if not (is_reply and leading):
        return 0
    # Before 2017 the prefix was displayed as part of the text, starting with the addressee's handle.
    starts_with_addressee = _handles(leading[0])[:1] == [(addressee or "").lower()]
    if displayed_range and not starts_with_addressee:
        return 0
    return leading.end()


def _skip_reason(tweet: Json, author: str | None, text: str) -> str | None:
    if tweet.get("retweeted_status") or _has_reference(tweet, "retweeted") or text.startswith("RT @"):
        return RETWEET  # its words and mentions were chosen by someone else
    is_withheld = WITHHELD_TEXT.search(text) and any(key.startswith("withheld") for key in tweet)
    if is_withheld or not author:
        return WITHHELD
    has_whole_text = tweet.get("extended_tweet") or tweet.get("full_text")
    if tweet.get("truncated") and not has_whole_text:
        return TRUNCATED
    return None


def _has_reference(tweet: Json, reference_type: str) -> bool:
    return any(reference["type"] == reference_type for reference in tweet.get("referenced_tweets") or [])


def _handles(text: str) -> list[str]:
    return [user.lower() for user in HANDLE.findall(URL.sub(" ", text))]


def _file_name(url: str) -> str:
    """The name that a downloader gives the picture: `AbC.jpg`, also for `AbC.jpg:large` and `AbC?format=jpg`."""
    parts = urlsplit(url)
    name = PurePosixPath(parts.path).name.split(":")[0]
    formats = parse_qs(parts.query).get("format")
    if formats and "." not in name:
        return f"{name}.{formats[0]}"
    return name
