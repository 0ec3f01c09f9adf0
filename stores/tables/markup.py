"""Removes HTML tags and entities from a post."""

import html
import re

import numpy as np

# Only HTML's own elements, so that `a < b` and `List<int>` in plain text survive.
_INLINE = "a|abbr|b|bdi|code|del|em|font|i|ins|kbd|mark|s|small|span|strike|strong|sub|sup|u"
_BLOCK = (
    "article|aside|blockquote|body|br|dd|details|div|dl|dt|figcaption|figure|h[1-6]|header|hr|html|iframe|img|li|ol"
    "|p|pre|script|section|style|summary|svg|table|tbody|td|th|thead|tr|ul|use"
)
_ATTRIBUTES = r"\s[^<>=]*=[^<>]*"
_COMMENT = r"<!--[^<>]*>"
TAG = re.compile(rf"</?(?:(?P<inline>{_INLINE})|{_BLOCK})(?:{_ATTRIBUTES}|\s*/?)>|{_COMMENT}", re.IGNORECASE)
_TAG_OR_ENTITY = re.compile(rf"{TAG.pattern}|(?P<entity>&#?\w+;)", re.IGNORECASE)
_LONG_NUMERIC_ENTITY = re.compile(r"&#([0-9]{9,})")


def unescape(text: str) -> str:
    """Like `html.unescape`, which fails on an entity whose number has thousands of digits."""
    return html.unescape(_LONG_NUMERIC_ENTITY.sub(_shortened_entity, text))


def _shortened_entity(entity: re.Match[str]) -> str:
    """Eight digits are already past the last character, so more would change nothing."""
    digits = entity[1].lstrip("0")
    return "&#0" + digits[:8]


def without_tags(text: str) -> str:
    return TAG.sub(_tag_replacement, text)


def _tag_replacement(tag: re.Match[str]) -> str:
    """An inline tag can lie inside a word, as in `#<span>tag</span>`. Any other tag separates two words."""
    return "" if tag["inline"] else " "


class PlainText:
    """Holds a post without its HTML, and converts character offsets between that text and the post as written."""

    def __init__(self, written: str) -> None:
        self.text = written
        # For each character of `text`, and for its end, the offset in `written`. None if the post has no tags.
        self._written_offsets: np.ndarray | None = None
        if not TAG.search(written):
            return
        pieces = []
        offsets: list[int] = []
        position = 0
        for markup in _TAG_OR_ENTITY.finditer(written):
            replacement = unescape(markup[0]) if markup["entity"] else _tag_replacement(markup)
            piece = written[position : markup.start()] + replacement
            pieces.append(piece)
            offsets.extend(range(position, position + len(piece)))
            position = markup.end()
        pieces.append(written[position:])
        offsets.extend(range(position, len(written) + 1))
        self.text = "".join(pieces)
        self._written_offsets = np.array(offsets)

    def from_written(self, offset: int) -> int:
        if self._written_offsets is None:
            return offset
        return int(np.searchsorted(self._written_offsets, offset))

    def to_written(self, offset: int) -> int:
        if self._written_offsets is None:
            return offset
        return int(self._written_offsets[offset])
