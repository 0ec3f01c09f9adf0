"""Handles in a post's text, however its platform writes or links them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stores.tables import cells
from stores.tables.markup import unescape, without_tags

# Not the www of "Awww.thanks". Japanese can come before or after with no space.
URL = re.compile(r"(?i:https?://|(?<![^\W\u2e80-\uffff])www\.(?=[\w-]+\.\w))[^\s\u2e80-\uffff]+")
# A Latin name ends where Chinese, Japanese or Korean text begins, as no space need come between.
_LATIN = r"[^\W\u2e80-\uffff]"
# Two hyphens are a dash, except within a domain name.
_REST = rf"(?:(?:[.-]|-{{1,9}}\.|-{{2,9}}(?=[\w-]{{1,63}}\.\w)){_LATIN}+)*"
_NAME = rf"(?:(?:-(?=[\w-]{{1,63}}\.\w))?[A-Za-z0-9_]{_LATIN}*|\w+){_REST}"
_SERVER = r"@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
_REDDIT_NAME = rf"-*{_LATIN}(?:{_LATIN}|-|\.(?={_LATIN}))*"
ANY_HANDLE = re.compile(rf"[@＠]{_NAME}(?:{_SERVER})?|(?:(?<!\w)/)?\b[uU]/(?:{_REDDIT_NAME}|\w+)")
_MENTION = re.compile(rf"(?<![A-Za-z0-9_])(?:{ANY_HANDLE.pattern})")  # not an e-mail address
_SIGN = re.compile(r"[@＠<]|[uU]/|&[#cl]|\[~|\[(?i:user)")  # a quick test: every mention has one, perhaps as an entity

_PROFILE_PATH = r"/(?:@|#/@|(?:u|users?|profile|people|members)/)"
_PROFILE_SITE = r"(?:(?:mobile|www)\.)?(?:twitter\.com|x\.com|instagram\.com|facebook\.com|t\.me)/"
_PROFILE = re.compile(rf"(?:(?:https?:)?//[^/]+)?{_PROFILE_PATH}|https?://{_PROFILE_SITE}\w+/?$", re.IGNORECASE)
# As Bluesky and Reddit show a link: with no https:// in front.
BARE_PROFILE_LINK = re.compile(
    rf"(?<![\w.@-])(?:[\w-]+(?:\.[\w-]+)+{_PROFILE_PATH}|{_PROFILE_SITE})[^\s\u2e80-\uffff]+", re.IGNORECASE
)
_ACCOUNT = re.compile(r"https?://(?P<server>[^/:]+)[:\d]*/(?:@|users/)(?P<name>[^/?#]+)/?")  # on Mastodon and its kin

_HTML_LINK = re.compile(r"<a\s([^<>]*)>((?:(?!<a\s).)*?)</a>", re.IGNORECASE | re.DOTALL)
_ATTRIBUTE = re.compile(r"""(?<![\w-])(href|class)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", re.IGNORECASE)
_MARKDOWN_LINK = re.compile(r"""\[([^\[\]]*)\]\(((?:https?://|/)[^\s()\[]*)(?: "[^"()\[]*")?\)""")
_ESCAPED_UNDERSCORE = re.compile(r"(?<=[\w/@-])\\_")  # as Markdown writes that of a name
_CHAT_MENTION = re.compile(r"<@!?(\w+)(?:\|[^<>]*)?>")  # Slack and Discord
# Names that may hold spaces.
_NAMED_MENTION = re.compile(
    r"@_?\*\*([^*|\n]{1,80})(?:\|\d+)?\*\*"  # Zulip
    r"|@\[([^\[\]]{1,80})\]\([^\s()]{1,200}\)"  # editors that write a mention as a link
    r"|<at\b[^<>]*>([^<>]{1,80})</at>"  # Teams
    r"|\[~([^\[\]]{1,80})\]"  # Jira
    r"|\[user(?:=[^\[\]]*)?\]@?([^\[\]]{1,80})\[/user\]",  # XenForo
    re.IGNORECASE,
)
_EMPHASISED_HANDLE = re.compile(r"(?<![\w@/])(_{1,3})((?:[@＠]|/?[uU]/)\S{1,80}?)\1(?!\w)")  # _@al_ in Markdown
# The head of a Discourse or XenForo quote names the quoted user.
_QUOTE_HEAD = re.compile(
    r"""\[quote(?:=[^\[\]]*)?\]|\[/quote\]|<aside class="quote(?:(?!<aside).)*?<blockquote>""", re.S | re.I
)
_CODE = re.compile(r"<code\b(?:(?!<code).)*?</code>|```.*?```|(?<!\w)`[^`\n]+`", re.DOTALL)


@dataclass
class Link:
    """A link in HTML or Markdown."""

    label: str
    target: str
    classes: Sequence[str] = ()

    @property
    def is_mention(self) -> bool:
        is_marked = "mention" in self.classes and "hashtag" not in self.classes
        return (is_marked and not self.label.startswith("#")) or bool(ANY_HANDLE.fullmatch(self.label.strip()))

    @property
    def names_a_user(self) -> bool:
        """A link to a profile does too, whatever its label."""
        return self.is_mention or bool(_PROFILE.match(self.target))

    @property
    def handle(self) -> str:
        """Mastodon shows only `@name`, which people on two servers can share. The target has the server."""
        if account := _ACCOUNT.fullmatch(self.target):
            return f"@{account['name']}" if "@" in account["name"] else f"@{account['name']}@{account['server']}"
        if ANY_HANDLE.fullmatch(self.label.strip()):
            return self.label
        return "@" + self.target.rstrip("/").rpartition("/")[2]


def without_markup(post: str, show: Callable[[Link], str]) -> str:
    """The post as plain text, with each link as `show` writes it."""

    def html_link(found: re.Match[str]) -> str:
        attributes = {name.lower(): "".join(value) for name, *value in _ATTRIBUTE.findall(found[1])}
        return show(Link(without_tags(found[2]), attributes.get("href", ""), attributes.get("class", "").split()))

    if post.startswith("&lt;") and "<" not in post:  # Reddit's API escapes its HTML once more
        post = unescape(post)
    post = _NAMED_MENTION.sub(lambda found: show(Link(f"@{_name_in(found)}", "", ["mention"])), post)
    if "<" in post or "[" in post:
        post = without_tags(_HTML_LINK.sub(html_link, _QUOTE_HEAD.sub(" ", post)))
    post = unescape(post)
    if "\\" in post:
        post = _ESCAPED_UNDERSCORE.sub("_", post)
    if "_" in post:
        post = _EMPHASISED_HANDLE.sub(r"\2", post)
    post = _CHAT_MENTION.sub(r"@\1", post)
    return _MARKDOWN_LINK.sub(lambda found: show(Link(found[1], found[2])), post)


def _name_in(named_mention: re.Match[str]) -> str:
    return next(filter(None, named_mention.groups()))


def handles(post: str) -> list[str]:
    """The users that a text mentions."""
    if not _SIGN.search(post):
        return []
    post = _CODE.sub(" ", post)
    named = list(map(_name_in, _NAMED_MENTION.finditer(post)))
    post = _NAMED_MENTION.sub(" ", post)
    text = without_markup(post, lambda link: f" {link.handle} " if link.is_mention else link.label)
    text = URL.sub(" ", text)
    if "/" in text:
        text = BARE_PROFILE_LINK.sub(" ", text)
    return cells.users([*named, *_MENTION.findall(text)])


def home_server(mentions: list[list[str]], authors: Sequence[str | None], known: str | None) -> str | None:
    """Mastodon writes the authors of the export's own server as `name`, though its links say `name@server`.

    That server is the one that no author is written with, and that most links to such bare names lead to. A few posts
    cannot show it, so one that is `known` from the earlier posts comes first.
    """
    written = set(filter(None, authors))
    elsewhere = {author.partition("@")[2] for author in written}
    if known and known not in elsewhere:
        return known
    accounts = [user.partition("@") for user in {user for users in mentions for user in users} if "@" in user]
    votes = Counter(server for name, _, server in accounts if name in written and server not in elsewhere)
    return next((server for server, count in votes.most_common(1) if count > max(1, votes.total() / 2)), None)


def without_server(mentions: list[list[str]], server: str) -> list[list[str]]:
    return [list(dict.fromkeys(user.removesuffix(f"@{server}") for user in users)) for users in mentions]
