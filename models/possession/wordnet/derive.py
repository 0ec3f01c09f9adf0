"""Derive nouns.json.gz from WordNet 3.0's database files (Debian: wordnet-base).

python -m models.possession.wordnet.derive /usr/share/wordnet
"""

import gzip
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.possession.wordnet import NOUNS_FILE, TOPS, descendants

AGENT_FILES = {"05", "14", "18"}  # the lexicographer files of animals, groups and people
TAGGED_AS = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
COMMON_SENSE_SHARE = 0.12
MOSTLY_OTHER_BELOW = 0.3
VERB_FORMS = 4


@dataclass
class Synset:
    words: list[str]
    kinds: list[str]
    lexicographer_file: str


def records(path: Path) -> Iterator[list[str]]:
    """The fields of each line, without the licence header and the glosses."""
    for line in path.read_text(encoding="utf-8").splitlines():
        if not line.startswith(" "):
            yield line.partition("|")[0].split()


def read_senses(folder: Path, part: str) -> dict[str, list[str]]:
    """Each word's synset offsets, commonest first."""
    return {fields[0]: fields[-int(fields[2]) :] for fields in records(folder / f"index.{part}")}


def read_synsets(folder: Path) -> dict[str, Synset]:
    return {
        fields[0]: Synset(
            words=[word.lower() for word in fields[4 : 4 + 2 * int(fields[3], 16) : 2]],
            kinds=[fields[at + 1] for at, field in enumerate(fields) if field == "~"],
            lexicographer_file=fields[1],
        )
        for fields in records(folder / "data.noun")
    }


def read_counts(folder: Path) -> dict[tuple[str, str], Counter[int]]:
    """How often each sense of a (word, part of speech) occurs in WordNet's tagged corpus."""
    counts: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for key, sense, count in records(folder / "cntlist.rev"):
        word, _, code = key.partition("%")
        counts[word, TAGGED_AS[code[0]]][int(sense)] += int(count)
    return counts


def is_common(sense: int, counts: Counter[int]) -> bool:
    """The order of senses means nothing for a word that the corpus lacks, so all of them count."""
    total = counts.total()
    return (sense <= 2 and total < 10) or counts[sense] >= COMMON_SENSE_SHARE * total


def derive(folder: Path) -> dict[str, Any]:
    senses = {part: read_senses(folder, part) for part in ("noun", "verb", "adj", "adv")}
    nouns, synsets, counts = senses["noun"], read_synsets(folder), read_counts(folder)

    def sense(word: str, offset: str) -> int:
        return nouns[word].index(offset) + 1

    def name(offset: str) -> str:
        word = synsets[offset].words[0]
        return f"{word}.n.{sense(word, offset):02d}"

    irregular = {row[0]: row[1] for row in records(folder / "verb.exc")}

    def verb_behind(word: str) -> str | None:
        """The verb that "spoke" or "facing" is a form of."""
        stems = [word[:-3], word[:-3] + "e"] if word.endswith("ing") and len(word) > 5 else []
        return irregular.get(word) or next((s for s in stems if s in senses["verb"]), None)

    def share(word: str, part: str) -> float:
        uses = {p: counts[word, p].total() + 1.0 for p in senses if word in senses[p]}
        if verb := verb_behind(word):
            uses["verb"] = uses.get("verb", 0) + counts[verb, "verb"].total() / VERB_FORMS
        return uses.get(part, 0) / sum(uses.values())

    kinds = {name(offset): [name(kind) for kind in s.kinds] for offset, s in synsets.items()}
    kept = descendants(kinds, TOPS)
    common: dict[str, list[str]] = defaultdict(list)
    rare: dict[str, list[str]] = defaultdict(list)
    for offset, synset in synsets.items():
        for word in synset.words if name(offset) in kept else ():
            usual = is_common(sense(word, offset), counts[word, "noun"])
            (common if usual else rare)[name(offset)].append(word)
    words = {word for group in (*common.values(), *rare.values()) for word in group}
    seldom_nouns = {word for word in words if share(word, "noun") < MOSTLY_OTHER_BELOW}
    mostly_verbs = {word for word in seldom_nouns if share(word, "verb") >= 0.5}
    return {
        "kinds": {synset: kinds[synset] for synset in kept},
        "common": common,
        "rare": rare,
        "plurals": {row[0]: row[1] for row in records(folder / "noun.exc") if row[1] in words},
        "verbs": sorted(word for word in words if word in senses["verb"] or verb_behind(word)),
        "mostly_verbs": sorted(mostly_verbs),
        "mostly_modifiers": sorted(seldom_nouns - mostly_verbs),
        "adjectives": sorted(w for w in senses["adj"] if counts[w, "adj"] and share(w, "adj") >= 0.5),
        "agents": sorted(
            word
            for word, offsets in nouns.items()
            if counts[word, "noun"] and synsets[offsets[0]].lexicographer_file in AGENT_FILES
        ),
    }


if __name__ == "__main__":
    derived = json.dumps(derive(Path(sys.argv[1])), sort_keys=True, separators=(",", ":"))
    NOUNS_FILE.write_bytes(gzip.compress(derived.encode(), mtime=0))
