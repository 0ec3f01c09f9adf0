"""Words and vocabularies."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from stores.tables.cells import NAME, URL

PAD, UNKNOWN = 0, 1
# Wider than what counts as a mention, so that no part of @jane.doe or @jane@host is left.
ANY_HANDLE = re.compile(rf"[@＠](?:{NAME})(?:[.-][A-Za-z0-9_]+)*")
# Chinese and Japanese have no spaces, so each of their characters is a word. Combining marks and
# the Indic and Thai blocks are listed because \w leaves out their vowel signs.
WORD = re.compile(
    r"<url>|[\u3040-\u30ff\u3400-\u9fff]"
    r"|(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0900-\u0963\u0966-\u0e7f])+(?:'[a-z]+)?"
    r"|[\u2600-\u27bf\U0001f300-\U0001faff]"
)
STRAIGHT = str.maketrans("‘’“”", "''\"\"")
_STOP_WORDS = """
a about after all also am an and any are as at be been before being but by can could did do does for from had has
have he her here him his how i i'm if in into is it it's its me my of on or our out over she should so some than
that the their them then there these they this those to too up us was we were what when where which while who why
will with would you your <url>
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def words(text: str) -> list[str]:
    """Lower-case words and emoji, with `<url>` for each link."""
    text = unicodedata.normalize("NFKC", html.unescape(text)).lower().translate(STRAIGHT)
    return WORD.findall(URL.sub(" <url> ", text))


def strip_handles(text: str) -> str:
    """The text without @handles, links (which can name a profile) and the gaps that show where they were."""
    return " ".join(ANY_HANDLE.sub(" ", URL.sub(" ", html.unescape(text))).translate(STRAIGHT).split())


class Vocabulary:
    """Numbers for words. The first two are PAD and UNKNOWN."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.numbers = {word: number for number, word in enumerate(self.words)}

    @classmethod
    def build(cls, texts: Iterable[Iterable[str]], min_count: int = 1, max_size: int | None = None) -> "Vocabulary":
        """The commonest words first."""
        counts = Counter(chain.from_iterable(texts)).most_common(max_size)
        return cls(["<pad>", "<unk>", *(word for word, count in counts if count >= min_count)])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, texts: Sequence[Sequence[str]], length: int) -> np.ndarray:
        """(texts, length), cut or padded at the end."""
        encoded = np.full((len(texts), length), PAD, dtype=np.int64)
        for row, text in zip(encoded, texts, strict=True):
            row[: len(text)] = [self.numbers.get(word, UNKNOWN) for word in text[:length]]
        return encoded
