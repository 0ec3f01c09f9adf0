"""Find the objects in a post that its author might possess (the paper's section 3)."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from models.possession import wordnet
from models.possession.grammar import FUNCTION_WORDS, is_name, is_noun

FIRST_PERSON = frozenset({"i", "me", "my", "mine", "im", "ive", "imma"})  # "id" and "ill" are other words too
LONGEST_COMPOUND = 3
# Links and handles are single tokens, so that no noun is found inside one.
TOKEN = re.compile(r"https?://\S+|www\.\S+|@\w+|n['’]t\b|['’](?:s|m|d|ll|re|ve)\b|(?:(?!n['’]t\b)\w)+|\S", re.I)
PLURAL_ENDINGS = (("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"),
                  ("shes", "sh"), ("oes", "o"), ("ies", "y"))  # fmt: skip


class Span(NamedTuple):
    """A piece of a post, as written, and its character offset."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokenize(text: str) -> list[Span]:
    """Words, clitics and marks, split as GloVe's vocabularies are: "do", "n't", "#", "bike"."""
    return [Span(match.group(), match.start()) for match in TOKEN.finditer(text)]


def normalize(word: str) -> str:
    return word.lower().replace("’", "'")


def closed_up(noun: str) -> str:
    """One spelling for "cell phone", "cell-phone" and "cellphone"."""
    return re.sub(r"[\s_-]", "", normalize(noun))


@dataclass(kw_only=True)
class FinderConfig:
    roots: tuple[str, ...] = (
        "device.n.01",
        "container.n.01",
        "covering.n.02",
        "vehicle.n.01",
        "electronic_equipment.n.01",
        "camera.n.01",
        "tableware.n.01",
    )
    """WordNet synsets whose nouns are possessees. The last three add phones, cameras and forks."""
    extra_nouns: tuple[str, ...] = ("smartphone", "smartwatch", "iphone", "ipad", "earbud", "hoodie")
    """Possessees that WordNet 3.0 lacks."""
    excluded_nouns: tuple[str, ...] = ("fan", "filter", "launch", "mini", "release", "safe")
    """Nouns that almost never name a possession in social media: the paper's six."""
    rare_senses: bool = False
    """Also take nouns that seldom mean such an object, as "head", "line" and "action"."""
    first_person: bool = True
    """Skip posts with none of I, me, my and mine."""


class Finder:
    """`Finder().find("I sold my bike")` is `[Span("bike", 10)]`."""

    def __init__(self, config: FinderConfig | None = None) -> None:
        self._config = config = config or FinderConfig()
        self._wordnet = wordnet.load()
        nouns = self._wordnet.nouns_under(config.roots, config.rare_senses)
        self._nouns = {closed_up(noun) for noun in (*nouns, *config.extra_nouns)}
        self._excluded = {closed_up(noun) for noun in config.excluded_nouns}

    def find(self, text: str) -> list[Span]:
        tokens = tokenize(text)
        words = [normalize(token.text) for token in tokens]
        if self._config.first_person and FIRST_PERSON.isdisjoint(words):
            return []
        written = [token.text for token in tokens]
        found, at = [], 0
        while at < len(words):
            length = self._match(tokens, words, at)
            if length > 1 or (length and not is_name(written, words, at, self._wordnet)):
                start, end = tokens[at].start, tokens[at + length - 1].end
                found.append(Span(text[start:end], start))
            at += length or 1
        return found

    def _match(self, tokens: Sequence[Span], words: Sequence[str], at: int) -> int:
        """How many tokens the longest possessee that starts here takes; 0 when there is none."""
        for length, written in reversed(list(_phrases(tokens, words, at))):
            readings = list(self._singulars(written))
            noun = next((reading for reading in readings if reading in self._nouns), None)
            if noun is None or not self._excluded.isdisjoint(readings):
                continue
            if length > 1 and noun not in self._wordnet.verbs:
                return length
            if is_noun(words, at, length, noun, self._wordnet):
                return length
        return 0

    def _singulars(self, word: str) -> Iterator[str]:
        yield self._wordnet.plurals.get(word, word)
        yield word
        # Two-letter stems would make objects of "gas" and "has".
        for plural, singular in PLURAL_ENDINGS if len(word) > 3 and word[-2:] != "ss" else ():
            if word.endswith(plural):
                yield word.removesuffix(plural) + singular


def _phrases(tokens: Sequence[Span], words: Sequence[str], at: int) -> Iterator[tuple[int, str]]:
    """The word at `at` and the compounds that it may begin, as (token count, closed-up spelling)."""
    written = words[at]
    yield 1, written
    if written in FUNCTION_WORDS or not written.isalnum():
        return
    end = at + 1
    for _ in range(LONGEST_COMPOUND - 1):
        if end < len(words) and words[end] == "-" and tokens[end].start == tokens[end - 1].end:
            end += 1
        if end >= len(words) or words[end] in FUNCTION_WORDS or not words[end].isalpha():
            return
        written += words[end]
        end += 1
        yield end - at, written
