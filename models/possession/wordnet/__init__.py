"""The part of WordNet 3.0 that the possessee finder needs. derive.py writes it; see LICENSE."""

import gzip
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from stores.errors import InputError

NOUNS_FILE = Path(__file__).with_name("nouns.json.gz")
TOPS = ("artifact.n.01", "animal.n.01")


@dataclass(frozen=True)
class WordNet:
    """Holds the fields of nouns.json.gz: the synsets under `TOPS`, their words, and how those words are used."""

    kinds: dict[str, list[str]]  # synset -> its direct hyponyms
    common: dict[str, list[str]]  # synset -> the words that often mean it
    rare: dict[str, list[str]]  # synset -> the words that seldom do, as "head" for a tape head
    plurals: dict[str, str]  # irregular plural -> singular
    verbs: frozenset[str]  # nouns that can be verbs too
    mostly_verbs: frozenset[str]
    mostly_modifiers: frozenset[str]  # nouns that are usually adjectives or adverbs
    adjectives: frozenset[str]
    agents: frozenset[str]  # people, groups and animals: likely subjects of a verb

    def nouns_under(self, roots: Iterable[str], rare_senses: bool = False) -> set[str]:
        nouns: set[str] = set()
        for root in roots:
            if root not in self.kinds:
                close = ", ".join(get_close_matches(root, self.kinds)) or "device.n.01"
                raise InputError(
                    f"The root {root!r} is no WordNet 3.0 synset under {' or '.join(TOPS)}. Name one such as {close}."
                )
            for synset in descendants(self.kinds, [root]):
                nouns.update(self.common.get(synset, ()))
                if rare_senses:
                    nouns.update(self.rare.get(synset, ()))
        return nouns


def descendants(kinds: Mapping[str, list[str]], roots: Iterable[str]) -> set[str]:
    """The roots and every synset below them."""
    found = set()
    level = set(roots)
    while level:
        found |= level
        level = {kind for synset in level for kind in kinds[synset]} - found
    return found


@cache
def load() -> WordNet:
    fields = json.loads(gzip.decompress(NOUNS_FILE.read_bytes()))
    word_sets = {name: frozenset(words) for name, words in fields.items() if isinstance(words, list)}
    return WordNet(**(fields | word_sets))
