"""The text that a reader sees in a post written as HTML."""

import html
import re

import numpy as np

# Only HTML's own elements, so that `a < b` and `List<int>` in plain text survive.
_INLINE = "a|abbr|b|bdi|code|del|em|font|i|ins|kbd|mark|s|small|span|strike|strong|sub|sup|u"
_BLOCK = (
    "article|aside|blockquote|body|br|dd|details|div|dl|dt|figcaption|figure|h[1-6]|header|hr|html|iframe|img|li|ol"
    "|p|pre|script|section|style|summary|svg|table|tbody|td|th|thead|tr|ul|use"
)
TAG = re.compile(rf"</?(?:(?P<inline>{_INLINE})|{_BLOCK})(?:\s[^<>=]*=[^<>]*|\s*/?)>|<!--[^<>]*>", re.IGNORECASE)
_TAG_OR_ENTITY = re.compile(rf"{TAG.pattern}|(?P<entity>&#?\w+;)", re.IGNORECASE)
_LONG_NUMBER = re.compile(r"&#([0-9]{9,})")


def unescape(text: str) -> str:
    """`html.unescape`, which alone fails on a number of thousands of digits. Eight are past every character."""
    return html.unescape(_LONG_NUMBER.sub(lambda found: "&#0" + found[1].lstrip("0")[:8], text))


def without_tags(text: str) -> str:
    return TAG.sub(_shown, text)


class PlainText:
    """A post without its HTML, for a model whose offsets count characters of the post as it was written."""

    def __init__(self, written: str) -> None:
        self.text = written
        self._sources: np.ndarray | None = None  # each character's offset in `written`, and then its length
        if not TAG.search(written):
            return
        pieces, sources, done = [], list[int](), 0
        for found in _TAG_OR_ENTITY.finditer(written):
            shown = unescape(found[0]) if found["entity"] else _shown(found)
            pieces += [written[done : found.start()], shown]
            sources += range(done, found.start() + len(shown))
            done = found.end()
        self.text = "".join(pieces) + written[done:]
        self._sources = np.array([*sources, *range(done, len(written) + 1)])

    def from_written(self, offset: int) -> int:
        return offset if self._sources is None else int(np.searchsorted(self._sources, offset))

    def to_written(self, offset: int) -> int:
        return offset if self._sources is None else int(self._sources[offset])


def _shown(tag: re.Match[str]) -> str:
    """An inline tag can lie inside a word, as in `#<span>tag</span>`. Any other parts two words."""
    return "" if tag["inline"] else " "
