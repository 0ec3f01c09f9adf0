"""Derives nouns.json.gz from WordNet 3.0's database files (Debian: wordnet-base). `man wndb` describes their fields.

python -m models.possession.wordnet.derive /usr/share/wordnet
"""

import gzip
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from models.possession.wordnet import NOUNS_FILE, TOPS, descendants

PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
PART_OF_SENSE_TYPE = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
AGENT_FILES = {"05", "14", "18"}  # the lexicographer files of animals, groups and people
HYPONYM_POINTER = "~"

COMMON_SENSE_SHARE = 0.12  # of a noun's uses
FEW_USES = 10  # of a noun that has fewer, the first senses are common whatever their counts
FIRST_SENSES = 2
SELDOM_A_NOUN_SHARE = 0.3  # of a word's uses
VERB_FORMS = 4  # a verb's count is shared among its forms


@dataclass
class Synset:
    """A set of nouns that have one meaning."""

    words: list[str]
    hyponyms: list[str]  # their offsets
    lexicographer_file: str


class Database:
    """Reads WordNet's files, and says how a word is used. A synset is known by its offset in data.noun."""

    def __init__(self, folder: Path) -> None:
        self.senses = {part: _read_senses(folder / f"index.{part}") for part in PARTS_OF_SPEECH}
        self.synsets = _read_synsets(folder / "data.noun")
        self.counts = _read_counts(folder / "cntlist.rev")
        self.irregular_verbs = {form: base for form, base, *_ in _records(folder / "verb.exc")}
        self.irregular_plurals = [(form, base) for form, base, *_ in _records(folder / "noun.exc")]

    def sense_number(self, noun: str, offset: str) -> int:
        return self.senses["noun"][noun].index(offset) + 1

    def synset_name(self, offset: str) -> str:
        """Such as device.n.01."""
        word = self.synsets[offset].words[0]
        return f"{word}.n.{self.sense_number(word, offset):02d}"

    def is_common_sense(self, noun: str, offset: str) -> bool:
        """Whether the noun often means this synset. The corpus says nothing against a noun that it lacks."""
        sense = self.sense_number(noun, offset)
        counts = self.counts[noun, "noun"]
        if sense <= FIRST_SENSES and counts.total() < FEW_USES:
            return True
        return counts[sense] >= COMMON_SENSE_SHARE * counts.total()

    def base_verb(self, word: str) -> str | None:
        """The verb that a word such as "spoke" or "facing" is a form of."""
        if word in self.irregular_verbs:
            return self.irregular_verbs[word]
        stem = word.removesuffix("ing")
        if stem != word and len(stem) > 2:
            for verb in (stem, stem + "e"):
                if verb in self.senses["verb"]:
                    return verb
        return None

    def share_as(self, word: str, part: str) -> float:
        """The share of the word's uses that are as this part of speech. Each possible part gets one extra use."""
        possible_parts = [other for other in PARTS_OF_SPEECH if word in self.senses[other]]
        uses = {other: self.counts[word, other].total() + 1.0 for other in possible_parts}
        verb = self.base_verb(word)
        if verb:
            uses["verb"] = uses.get("verb", 0) + self.counts[verb, "verb"].total() / VERB_FORMS
        return uses.get(part, 0) / sum(uses.values())

    def is_usually_adjective(self, word: str) -> bool:
        return bool(self.counts[word, "adj"]) and self.share_as(word, "adj") >= 0.5

    def is_agent(self, noun: str) -> bool:
        first_sense = self.synsets[self.senses["noun"][noun][0]]
        return bool(self.counts[noun, "noun"]) and first_sense.lexicographer_file in AGENT_FILES


def derive(database: Database) -> dict[str, Any]:
    """The fields of `WordNet`."""
    hyponyms = {}
    for offset, synset in database.synsets.items():
        hyponyms[database.synset_name(offset)] = [database.synset_name(hyponym) for hyponym in synset.hyponyms]
    kept_synsets = descendants(hyponyms, TOPS)

    common: dict[str, list[str]] = defaultdict(list)
    rare: dict[str, list[str]] = defaultdict(list)
    for offset, synset in database.synsets.items():
        name = database.synset_name(offset)
        if name in kept_synsets:
            for word in synset.words:
                words_by_synset = common if database.is_common_sense(word, offset) else rare
                words_by_synset[name].append(word)

    words = set(chain(*common.values(), *rare.values()))
    seldom_nouns = {word for word in words if database.share_as(word, "noun") < SELDOM_A_NOUN_SHARE}
    mostly_verbs = {word for word in seldom_nouns if database.share_as(word, "verb") >= 0.5}
    return {
        "kinds": {name: hyponyms[name] for name in kept_synsets},
        "common": common,
        "rare": rare,
        "plurals": {plural: singular for plural, singular in database.irregular_plurals if singular in words},
        "verbs": sorted(word for word in words if word in database.senses["verb"] or database.base_verb(word)),
        "mostly_verbs": sorted(mostly_verbs),
        "mostly_modifiers": sorted(seldom_nouns - mostly_verbs),
        "adjectives": sorted(filter(database.is_usually_adjective, database.senses["adj"])),
        "agents": sorted(filter(database.is_agent, database.senses["noun"])),
    }


def _records(path: Path) -> Iterator[list[str]]:
    """Yield the fields of each line, without the licence header and the glosses."""
    for line in path.read_text(encoding="utf-8").splitlines():
        if not line.startswith(" "):
            fields, _, _gloss = line.partition("|")
            yield fields.split()


def _read_senses(path: Path) -> dict[str, list[str]]:
    """Each word's synset offsets, commonest first."""
    return {word: rest[-int(synset_count) :] for word, _part, synset_count, *rest in _records(path)}


def _read_synsets(path: Path) -> dict[str, Synset]:
    synsets = {}
    for offset, lexicographer_file, _part, hex_word_count, *rest in _records(path):
        words_and_ids = rest[: 2 * int(hex_word_count, 16)]
        words = [word.lower() for word in words_and_ids[::2]]
        hyponyms = [target for pointer, target in pairwise(rest) if pointer == HYPONYM_POINTER]
        synsets[offset] = Synset(words, hyponyms, lexicographer_file)
    return synsets


def _read_counts(path: Path) -> dict[tuple[str, str], Counter[int]]:
    """How often each sense of a (word, part of speech) occurs in WordNet's tagged corpus."""
    counts: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for sense_key, sense_number, count in _records(path):
        word, _, code = sense_key.partition("%")
        part = PART_OF_SENSE_TYPE[code[0]]
        counts[word, part][int(sense_number)] += int(count)
    return counts


if __name__ == "__main__":
    derived = json.dumps(derive(Database(Path(sys.argv[1]))), sort_keys=True, separators=(",", ":"))
    NOUNS_FILE.write_bytes(gzip.compress(derived.encode(), mtime=0))
