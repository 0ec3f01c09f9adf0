"""Finds the objects in a post that its author might possess (the paper's section 3)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from models.possession import wordnet
from models.possession.grammar import FUNCTION_WORDS, is_name, is_noun
from models.possession.tokens import Span, normalise, tokenize

FIRST_PERSON = frozenset({"i", "me", "my", "mine", "im", "ive", "imma"})  # "id" and "ill" are other words too
LONGEST_COMPOUND = 3  # words
SINGULAR_ENDINGS = {"s": "", "ses": "s", "xes": "x", "zes": "z", "ches": "ch", "shes": "sh", "oes": "o", "ies": "y"}
SHORTEST_PLURAL = 4  # letters; shorter ones would make objects of "gas" and "has"


@dataclass(kw_only=True)
class FinderConfig:
    """Holds the settings that decide which nouns are possessees."""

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


class _Phrase(NamedTuple):
    """A word or a compound that may be a possessee."""

    length: int  # in tokens
    spelling: str  # with no spaces or hyphens


class Finder:
    """Finds possessees in a text: `Finder().find("I sold my bike")` is `[Span("bike", 10)]`."""

    def __init__(self, config: FinderConfig | None = None) -> None:
        config = config or FinderConfig()
        self._needs_first_person = config.first_person
        self._wordnet = wordnet.load()
        nouns = self._wordnet.nouns_under(config.roots, config.rare_senses)
        self._nouns = {_as_one_word(noun) for noun in (*nouns, *config.extra_nouns)}
        self._excluded = {_as_one_word(noun) for noun in config.excluded_nouns}

    def find(self, text: str) -> list[Span]:
        tokens = tokenize(text)
        words = [normalise(token.text) for token in tokens]
        if self._needs_first_person and FIRST_PERSON.isdisjoint(words):
            return []
        cased_words = [token.text for token in tokens]
        found = []
        position = 0
        while position < len(words):
            length = self._possessee_length(tokens, words, position)
            if length == 0 or (length == 1 and is_name(cased_words, words, position, self._wordnet)):
                position += 1
                continue
            start = tokens[position].start
            end = tokens[position + length - 1].end
            found.append(Span(text[start:end], start))
            position += length
        return found

    def _possessee_length(self, tokens: Sequence[Span], words: Sequence[str], position: int) -> int:
        """The number of tokens in the longest possessee that starts here, or 0 if there is none."""
        for length, spelling in reversed(_phrases(tokens, words, position)):
            singulars = self._possible_singulars(spelling)
            if self._nouns.isdisjoint(singulars) or self._excluded.intersection(singulars):
                continue
            noun = next(singular for singular in singulars if singular in self._nouns)
            can_only_be_a_noun = length > 1 and noun not in self._wordnet.verbs
            if can_only_be_a_noun or is_noun(words, position, length, noun, self._wordnet):
                return length
        return 0

    def _possible_singulars(self, word: str) -> list[str]:
        singulars = [self._wordnet.plurals.get(word, word), word]
        if len(word) >= SHORTEST_PLURAL and word.endswith("s") and not word.endswith("ss"):
            for plural_ending, singular_ending in SINGULAR_ENDINGS.items():
                if word.endswith(plural_ending):
                    singulars.append(word.removesuffix(plural_ending) + singular_ending)
        return singulars


def _as_one_word(noun: str) -> str:
    """One spelling for "cell phone", "cell-phone" and "cellphone"."""
    return re.sub(r"[\s_-]", "", normalise(noun))


def _phrases(tokens: Sequence[Span], words: Sequence[str], position: int) -> list[_Phrase]:
    """The word at this position and the compounds that it may begin, shortest first."""
    spelling = words[position]
    phrases = [_Phrase(1, spelling)]
    if spelling in FUNCTION_WORDS or not spelling.isalnum():
        return phrases
    end = position + 1
    while len(phrases) < LONGEST_COMPOUND and end < len(words):
        is_hyphen = words[end] == "-" and tokens[end].start == tokens[end - 1].end  # a dash has a space before it
        if is_hyphen:
            end += 1
        if end == len(words) or words[end] in FUNCTION_WORDS or not words[end].isalpha():
            break
        spelling += words[end]
        end += 1
        phrases.append(_Phrase(end - position, spelling))
    return phrases
