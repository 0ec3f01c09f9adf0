"""Reads a file of JSON Lines from the Twitter API as a posts table. `tweets` reads each line."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile

from stores.errors import InputError
from stores.tables.formats.json_lines import json_records, twitter_archive_error
from stores.tables.formats.tweets import EDITED, Json, Tweet, tweets_in

log = logging.getLogger("pool5")


def read_twitter(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Json]]:
    """Yield the line number and the row of each whole tweet. A tweet comes once, in its last version."""
    seen_ids: set[str] = set()  # overlapping searches return a tweet again
    latest_ids: dict[str, str] = {}  # by the id of the tweet's first version
    skip_reasons: dict[str, str] = {}  # by id
    with TemporaryFile("w+") as rows_file:  # an edit can come any number of lines after the tweet that it replaces
        for line, tweet in _read_tweets(path, encoding):
            if tweet.skip_reason:
                skip_reasons[tweet.id] = tweet.skip_reason
            elif tweet.id not in seen_ids:
                seen_ids.add(tweet.id)
                latest_ids[tweet.original_id] = _later_id(tweet.id, latest_ids.get(tweet.original_id, ""))
                rows_file.write(json.dumps([line, tweet.original_id, tweet.row()]) + "\n")

        skipped = Counter(reason for tweet_id, reason in skip_reasons.items() if tweet_id not in seen_ids)
        skipped[EDITED] = len(seen_ids) - len(latest_ids)
        _report_skipped(path, skipped, kept=len(latest_ids))

        rows_file.seek(0)
        for line, original_id, row in map(json.loads, rows_file):
            if row["post_id"] == latest_ids[original_id]:
                yield line, row


def _read_tweets(path: Path, encoding: str | None) -> Iterator[tuple[int, Tweet]]:
    for line, record in json_records(path, encoding):
        if isinstance(record, dict) and record.keys() == {"tweet"}:
            raise twitter_archive_error(path)
        try:
            tweets = list(tweets_in(record))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"{path}, line {line}: not a Twitter API v1.1 or v2 tweet with its author's name "
                f"({type(error).__name__}: {error}). Request v2 tweets with expansions=author_id, "
                "or use --format table for a plain table."
            ) from None
        for tweet in tweets:
            yield line, tweet


def _later_id(one: str, other: str) -> str:
    """Later tweets have higher ids."""
    return max(one, other, key=lambda digits: (len(digits), digits))


def _report_skipped(path: Path, skipped: Counter[str], kept: int) -> None:
    counts = "; ".join(f"{count:,} {reason}" for reason, count in skipped.items() if count)
    if not kept:
        only = f", only {counts}" if counts else ""
        raise InputError(f"{path} holds no posts{only}. Give a file with at least one whole tweet.")
    if counts:
        log.warning(f"Left out of {path}: {counts}.")
