"""Posts from Twitter API JSON Lines: v1.1 tweets, v2 response pages and flattened v2 tweets."""

import html
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, urlsplit

from stores.errors import InputError
from stores.tables.cells import handles
from stores.tables.files import json_records

Json = dict[str, Any]
# Lines of a stream or a search that carry no tweet.
NOTICES = {"delete", "limit", "scrub_geo", "status_withheld", "disconnect", "warning", "meta", "errors"}


def read_twitter(path: Path) -> Iterator[tuple[int, Json]]:
    """Rows of a posts table with their line numbers, without retweets and repeated tweets."""
    seen = set()
    for line, record in json_records(path):
        try:
            rows = list(_posts(record))
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}, line {line}: not a Twitter API v1.1 or v2 tweet with its author's name "
                f"({type(error).__name__}: {error}). Request v2 tweets with expansions=author_id, "
                "or use --format table for a plain table."
            ) from None
        for row in rows:
            if row["post_id"] not in seen:  # overlapping searches return a tweet again
                seen.add(row["post_id"])
                yield line, row


def _posts(record: Json) -> Iterator[Json]:
    tweets = record.get("data", record.get("statuses"))
    if tweets is None:
        tweets = [] if NOTICES & record.keys() and "id" not in record else [record]
    includes = record.get("includes", {})
    users = {user["id"]: user for user in includes.get("users", [])}
    media = {item["media_key"]: item for item in includes.get("media", [])}
    for tweet in tweets if isinstance(tweets, list) else [tweets]:
        if not _is_retweet(tweet):
            yield _version_1(tweet) if "user" in tweet else _version_2(tweet, users, media)


def _is_retweet(tweet: Json) -> bool:
    """A retweet's words and mentions were chosen by someone else."""
    return (
        bool(tweet.get("retweeted_status"))
        or any(other["type"] == "retweeted" for other in tweet.get("referenced_tweets") or [])
        or (tweet.get("full_text") or tweet.get("text", "")).startswith("RT @")
    )


def _version_1(tweet: Json) -> Json:
    body = tweet.get("extended_tweet") or tweet
    entities = body.get("entities") or {}
    media = (body.get("extended_entities") or entities).get("media", [])
    mentions = entities.get("user_mentions")
    return _row(
        tweet,
        author=tweet["user"]["screen_name"],
        text=body["full_text"] if "full_text" in body else body["text"],
        mentions=None if mentions is None else [user["screen_name"] for user in mentions],
        urls=[item.get("media_url_https") or item.get("media_url") for item in media],
    )


def _version_2(tweet: Json, users: Json, media: Json) -> Json:
    body = tweet.get("note_tweet") or tweet
    attachments = tweet.get("attachments") or {}
    items = attachments.get("media") or [media[key] for key in attachments.get("media_keys", []) if key in media]
    mentions = (body.get("entities") or {}).get("mentions")
    return _row(
        tweet,
        author=(tweet.get("author") or users[tweet["author_id"]])["username"],
        text=body["text"],
        mentions=None if mentions is None else [user["username"] for user in mentions],
        urls=[item.get("url") or item.get("preview_image_url") for item in items],
    )


def _row(tweet: Json, author: str, text: str, mentions: list[str] | None, urls: list[str | None]) -> Json:
    text = html.unescape(text)
    return {
        "post_id": tweet.get("id_str") or str(tweet["id"]),
        "author": author,
        "text": text,
        "created_at": tweet.get("created_at"),
        "image": next((_file_name(url) for url in urls if url), None),
        "mentions": handles(text) if mentions is None else mentions,
    }


def _file_name(url: str) -> str:
    """The name that a downloader gives the picture: `AbC.jpg`, also for `AbC?format=jpg`."""
    parts = urlsplit(url)
    name = PurePosixPath(parts.path).name.partition(":")[0]
    formats = parse_qs(parts.query).get("format")
    return f"{name}.{formats[0]}" if formats and "." not in name else name
