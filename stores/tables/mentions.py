"""Finds the users that a post's text mentions, however its platform writes or links them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stores.tables import cells
from stores.tables.markup import unescape, without_tags

# \u2e80-\uffff stands for Chinese, Japanese and Korean, which can follow a link or a name with no space.
# A URL starts with its scheme or with www., but not with the www. of "Awww.thanks".
URL = re.compile(r"(?i:https?://|(?<![^\W\u2e80-\uffff])www\.(?=[\w-]+\.\w))[^\s\u2e80-\uffff]+")

_LATIN = r"[^\W\u2e80-\uffff]"  # a word character of any script but those three
# The parts of a name after a dot or a hyphen. Two hyphens are a dash, except within a domain name.
_LATER_PARTS = rf"(?:(?:[.-]|-{{1,9}}\.|-{{2,9}}(?=[\w-]{{1,63}}\.\w)){_LATIN}+)*"
_NAME = rf"(?:(?:-(?=[\w-]{{1,63}}\.\w))?[A-Za-z0-9_]{_LATIN}*|\w+){_LATER_PARTS}"
_SERVER = r"@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
_REDDIT_NAME = rf"-*{_LATIN}(?:{_LATIN}|-|\.(?={_LATIN}))*"
ANY_HANDLE = re.compile(rf"[@＠]{_NAME}(?:{_SERVER})?|(?:(?<!\w)/)?\b[uU]/(?:{_REDDIT_NAME}|\w+)")
_MENTION = re.compile(rf"(?<![A-Za-z0-9_])(?:{ANY_HANDLE.pattern})")  # not an e-mail address
# Every mention has one of these, perhaps as an entity. The search is fast as each choice starts with a literal.
_MENTION_SIGN = re.compile(r"@|＠|<|u/|U/|&[#cl]|\[~|\[(?i:user)")

_PROFILE_PATH = r"/(?:@|#/@|(?:u|users?|profile|people|members)/)"
_PROFILE_SITE = r"(?:(?:mobile|www)\.)?(?:twitter\.com|x\.com|instagram\.com|facebook\.com|t\.me)/"
_PROFILE_URL = re.compile(rf"(?:(?:https?:)?//[^/]+)?{_PROFILE_PATH}|https?://{_PROFILE_SITE}\w+/?$", re.IGNORECASE)
# As Bluesky and Reddit show a link: with no https:// in front.
BARE_PROFILE_LINK = re.compile(
    rf"(?<![\w.@-])(?:[\w-]+(?:\.[\w-]+)+{_PROFILE_PATH}|{_PROFILE_SITE})[^\s\u2e80-\uffff]+", re.IGNORECASE
)
_MASTODON_ACCOUNT_URL = re.compile(r"https?://(?P<server>[^/:]+)[:\d]*/(?:@|users/)(?P<name>[^/?#]+)/?")

_HTML_LINK = re.compile(r"<a\s(?P<attributes>[^<>]*)>(?P<label>(?:(?!<a\s).)*?)</a>", re.IGNORECASE | re.DOTALL)
_ATTRIBUTE = re.compile(r"""(?<![\w-])(href|class)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", re.IGNORECASE)
_MARKDOWN_LINK = re.compile(r"""\[(?P<label>[^\[\]]*)\]\((?P<target>(?:https?://|/)[^\s()\[]*)(?: "[^"()\[]*")?\)""")
_ESCAPED_UNDERSCORE = re.compile(r"(?<=[\w/@-])\\_")  # as Markdown writes that of a name
_CHAT_MENTION = re.compile(r"<@!?(\w+)(?:\|[^<>]*)?>")  # Slack and Discord
# Mentions of names that may hold spaces. Each choice has one group, which is the name.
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
    r"""\[quote(?:=[^\[\]]*)?\]|\[/quote\]|<aside class="quote(?:(?!<aside).)*?<blockquote>""",
    re.DOTALL | re.IGNORECASE,
)
_CODE = re.compile(r"<code\b(?:(?!<code).)*?</code>|```.*?```|(?<!\w)`[^`\n]+`", re.DOTALL)


@dataclass
class Link:
    """Describes one link in HTML or Markdown."""

    label: str
    target: str
    classes: Sequence[str] = ()

    @property
    def is_mention(self) -> bool:
        is_hashtag = "hashtag" in self.classes or self.label.startswith("#")
        return ("mention" in self.classes and not is_hashtag) or self._label_is_handle

    @property
    def names_a_user(self) -> bool:
        """Whether the link is a mention, or leads to a profile under any label."""
        return self.is_mention or bool(_PROFILE_URL.match(self.target))

    @property
    def handle(self) -> str:
        """Mastodon shows only `@name`, which people on two servers can share. The target has the server."""
        account = _MASTODON_ACCOUNT_URL.fullmatch(self.target)
        if account and "@" in account["name"]:
            return f"@{account['name']}"
        if account:
            return f"@{account['name']}@{account['server']}"
        if self._label_is_handle:
            return self.label
        return "@" + self.target.rstrip("/").split("/")[-1]

    @property
    def _label_is_handle(self) -> bool:
        return ANY_HANDLE.fullmatch(self.label.strip()) is not None


def without_markup(post: str, link_text: Callable[[Link], str]) -> str:
    """The post as plain text, with each link replaced by what `link_text` gives for it."""
    # Each test with `in` only saves time: most posts have no markup.
    if post.startswith("&lt;") and "<" not in post:  # Reddit's API escapes its HTML once more
        post = unescape(post)
    post = _NAMED_MENTION.sub(lambda found: link_text(_named_mention_link(found)), post)
    if "<" in post or "[" in post:
        post = _QUOTE_HEAD.sub(" ", post)
        post = _HTML_LINK.sub(lambda found: link_text(_html_link(found)), post)
        post = without_tags(post)
    if "&" in post:
        post = unescape(post)
    if "\\" in post:
        post = _ESCAPED_UNDERSCORE.sub("_", post)
    if "_" in post:
        post = _EMPHASISED_HANDLE.sub(r"\2", post)
    if "<@" in post:
        post = _CHAT_MENTION.sub(r"@\1", post)
    return _MARKDOWN_LINK.sub(lambda found: link_text(Link(found["label"], found["target"])), post)


def _html_link(found: re.Match[str]) -> Link:
    attributes = {}
    for name, double_quoted, single_quoted, unquoted in _ATTRIBUTE.findall(found["attributes"]):
        attributes[name.lower()] = double_quoted or single_quoted or unquoted
    classes = attributes.get("class", "").split()
    return Link(without_tags(found["label"]), attributes.get("href", ""), classes)


def _named_mention_link(found: re.Match[str]) -> Link:
    return Link(f"@{_name_in(found)}", target="", classes=["mention"])


def _name_in(named_mention: re.Match[str]) -> str:
    return next(name for name in named_mention.groups() if name)


def handles(post: str) -> list[str]:
    """The users that a text mentions, each once, as `cells.user` spells them."""
    if not _MENTION_SIGN.search(post):
        return []
    if "`" in post or "<code" in post:
        post = _CODE.sub(" ", post)
    names = [_name_in(found) for found in _NAMED_MENTION.finditer(post)]
    if names:
        post = _NAMED_MENTION.sub(" ", post)
    for word in without_markup(post, _handle_or_label).split():
        # The patterns are slow, and few words need them.
        if "@" in word or "＠" in word or "u/" in word or "U/" in word:
            names += _handles_in_word(word)
    return cells.distinct(map(cells.user, names))


def _handle_or_label(link: Link) -> str:
    return f" {link.handle} " if link.is_mention else link.label


def _handles_in_word(word: str) -> list[str]:
    """A handle that is part of a link's address is not a mention."""
    if "." in word or "/" in word:
        word = URL.sub(" ", word)
        word = BARE_PROFILE_LINK.sub(" ", word)
    return _MENTION.findall(word)
