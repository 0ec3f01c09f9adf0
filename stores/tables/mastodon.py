"""Gives a Mastodon user one name.

An export writes the authors of its own server, the home server, as `name`. Its links to them say `name@server`.
"""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from stores.tables.schema import ARROW_TYPES
from stores.tables.table import Table


def find_home_server(posts: Table, known: str | None) -> str | None:
    """The server that no author is written with, and that most mentions of the authors without a server lead to.

    A few posts cannot show it, so one that is `known` from earlier posts comes first.
    """
    authors = set(posts.arrow["author"].drop_null().unique().to_pylist())
    other_servers = {author.partition("@")[2] for author in authors}
    if known and known not in other_servers:
        return known
    votes: Counter[str] = Counter()
    for user in pc.list_flatten(posts.arrow["mentions"]).unique().to_pylist():
        name, at_sign, server = user.partition("@")
        if at_sign and name in authors and server not in other_servers:
            votes[server] += 1
    for server, count in votes.items():
        if count > 1 and count > votes.total() / 2:
            return server
    return None


def with_local_mentions(posts: Table, home_server: str) -> Table:
    """The posts, with each mention of `name@home_server` shortened to `name`."""
    mentions = []
    for users in posts["mentions"]:
        shortened = (user.removesuffix(f"@{home_server}") for user in users)
        mentions.append(list(dict.fromkeys(shortened)))
    return posts.with_column("mentions", pa.array(mentions, ARROW_TYPES["users"]))
