"""Words and vocabularies."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

import numpy as np

from stores.tables.markup import unescape
from stores.tables.mentions import ANY_HANDLE, BARE_PROFILE_LINK, URL, without_markup

PAD, UNKNOWN = 0, 1
# A name that needs no @ to be a handle: al.bsky.social, al@one.example.
ADDRESS = re.compile(r"(?<![A-Za-z0-9_@＠-])(?<![A-Za-z0-9_]\.)[A-Za-z0-9_-]++(?:[.@][A-Za-z0-9_-]++)+")
JOINED_WORDS = re.compile(r"[.@](?<=[\w-].)[\w-]")
SPACED_HANDLE = re.compile(r"@ +([\w.-]*\w)")  # what is left of Mastodon's @<span>al</span> if tags became spaces
# Chinese and Japanese have no spaces, so each of their characters is a word. Combining marks and
# the Indic and Thai blocks are listed because \w leaves out their vowel signs.
WORD = re.compile(
    r"<url>|[\u3040-\u30ff\u3400-\u9fff]"
    r"|(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0900-\u0963\u0966-\u0e7f])+(?:'[a-z]+)?"
    r"|[\u2600-\u27bf\U0001f300-\U0001faff]"
)
LONGEST_NAME = 60
FOREIGN_SHARE = 0.1  # a table with this share of foreign texts needs the multilingual encoder
LANGUAGE_SAMPLE = 2000  # texts that are looked at to tell a table's language
LANGUAGE_CHARACTERS = 400  # of each text
NON_ASCII_SHARE = 0.2  # a text with more such letters is foreign
WORDS_TO_JUDGE = 12  # so is one with this many words, none of them common English
_COMMON_ENGLISH = frozenset(
    ["the", "and", "to", "of", "is", "it", "this", "that", "with", "for", "how", "what", "my", "you"]
)
_STOP_WORDS = """
a about after all also am an and any are as at be been before being but by can could did do does for from had has
have he her here him his how i i'm if in into is it it's its me my of on or our out over she should so some than
that the their them then there these they this those to too up us was we were what when where which while who why
will with would you your <url>
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def words(text: str) -> list[str]:
    """Lower-case words and emoji, with `<url>` for each link."""
    text = _straight_quotes(unicodedata.normalize("NFKC", unescape(text)).lower())
    return WORD.findall(URL.sub(" <url> ", text))


class KnownUsers:
    """Lower-case user names, for the handles that only a list of users can tell from the words around them."""

    def __init__(self, users: Iterable[str]) -> None:
        self.names = frozenset(users)
        self.short_names = frozenset(name.partition("@")[0] for name in self.names)
        self.odd_names = frozenset(name for name in self.names if not ANY_HANDLE.fullmatch(f"@{name}"))  # "al smith"

    def remove_from(self, text: str) -> str:
        if JOINED_WORDS.search(text):  # a quick test
            text = ADDRESS.sub(lambda found: " " if self._is_address(found[0].lower()) else found[0], text)
        text = SPACED_HANDLE.sub(lambda found: " " if found[1].lower() in self.short_names else found[0], text)
        if not self.odd_names:
            return text
        first, *rest = re.split("[@＠]", text)
        return first + "".join(_without_name(part, self.odd_names) for part in rest)

    def _is_address(self, written: str) -> bool:
        name, _, server = written.partition("@")
        return written in self.names or ("." in server and name in self.names)


def strip_handles(text: str, users: KnownUsers | None = None) -> str:
    """The text without markup, handles, links (which can name a profile) and the gaps that show where they were."""
    text = URL.sub(" ", without_markup(text, lambda link: "@user" if link.names_a_user else link.label))
    if "/" in text:
        text = BARE_PROFILE_LINK.sub(" ", text)
    if users:
        text = users.remove_from(text)
    return " ".join(_straight_quotes(ANY_HANDLE.sub(" ", text)).split())


def _straight_quotes(text: str) -> str:
    # Many times faster than str.translate, on text that is not ASCII.
    return text.replace("‘", "'").replace("’", "'").replace("“", '"').replace("”", '"')


def _without_name(after_sign: str, names: Collection[str]) -> str:
    """Drop the longest of these names from the start of the text after an @. If there is none, the @ comes back."""
    for end in range(min(len(after_sign), LONGEST_NAME), 0, -1):
        if unicodedata.normalize("NFKC", after_sign[:end]).lower() in names:
            return " " + after_sign[end:]
    return "@" + after_sign


def is_english(texts: Sequence[str]) -> bool:
    """Whether an encoder that knows only English will do for these texts."""
    sample = texts[:: max(1, len(texts) // LANGUAGE_SAMPLE)]
    return sum(map(_is_foreign, sample)) < FOREIGN_SHARE * len(sample)


def _is_foreign(text: str) -> bool:
    text = text[:LANGUAGE_CHARACTERS]
    letters = [character for character in text if character.isalpha()]
    if sum(not letter.isascii() for letter in letters) > NON_ASCII_SHARE * len(letters):
        return True
    found = words(text)
    return len(found) >= WORDS_TO_JUDGE and _COMMON_ENGLISH.isdisjoint(found)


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
