"""Tell "my watch" from "I watch" by the neighbouring words and WordNet's part-of-speech counts."""

from collections.abc import Sequence

from models.possession.wordnet import WordNet


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DETERMINERS = _words("a an the my your ur his its our their another every whose")
# These also stand alone before a verb: "let her watch it", "people that watch it".
WEAK_DETERMINERS = _words("her this that these those some any no each which what one two three 's")
SINGULAR_SUBJECTS = _words("he she it who everyone everybody someone somebody nobody anyone")
BEFORE_BARE_VERB = _words(
    "i we you u they ya me us him them to will would can cannot could shall should may might must "
    "do does did n't not dont cant wont didnt 'll 'd gonna wanna gotta lets please pls go come"
)
ADVERBS = _words("always never often just still also even ever sometimes only rather better again really")
OBJECT_OPENERS = DETERMINERS | _words("me you him her it us them this that these those out up how what")
PREPOSITIONS = _words("of for with without in on at by from about like into over under than as")
OTHER_FUNCTION_WORDS = _words(
    "and or but so if then when while because there here now too very well back mine yours "
    "am is are was were be been has have had 'm 're 've"
)
FUNCTION_WORDS = (
    DETERMINERS | WEAK_DETERMINERS | SINGULAR_SUBJECTS | BEFORE_BARE_VERB | ADVERBS
    | OBJECT_OPENERS | PREPOSITIONS | OTHER_FUNCTION_WORDS
)  # fmt: skip
MOST_MODIFIERS = 4


def is_noun(words: Sequence[str], at: int, length: int, lemma: str, wordnet: WordNet) -> bool:
    """Whether `words[at : at + length]`, a form of `lemma`, is used as a noun."""
    before = [word for word in words[max(0, at - MOST_MODIFIERS - 1) : at] if word not in '#"“']
    previous = before[-1] if before else "."
    following = words[at + length] if at + length < len(words) else "."
    plural = "".join(words[at : at + length]) != lemma and words[at + length - 1].endswith("s")
    if words[at] in FUNCTION_WORDS:
        return lemma == "can" and previous in DETERMINERS
    if lemma in wordnet.mostly_modifiers:
        return _in_noun_phrase(before, wordnet) and not _is_content(following)
    if lemma not in wordnet.verbs or previous in DETERMINERS:
        return True
    if _expects_verb(before, plural, wordnet):
        return False
    takes_object = following in OBJECT_OPENERS or following.startswith("@")
    if lemma not in wordnet.mostly_verbs:
        opens_clause = previous in ("and", "then", ".", "!", "?")
        return plural or not (takes_object and opens_clause)
    if previous in wordnet.adjectives and previous not in FUNCTION_WORDS:
        return True
    if takes_object or previous in wordnet.agents:
        return False
    # A bare plural after a preposition or a verb is a noun too: "I collect watches".
    bare_plural = plural and (previous in PREPOSITIONS or not _is_content(following))
    return bare_plural or _in_noun_phrase(before, wordnet)


def is_name(written: Sequence[str], words: Sequence[str], at: int, wordnet: WordNet) -> bool:
    """A capitalised singular with no determiner, amid lower-case words: "I thank Mike"."""
    nearby = [word for word in written[max(0, at - 3) : at + 4] if word.isalpha()]
    return (
        written[at].istitle()
        and not written[at].endswith("s")
        and at > 0
        and written[at - 1].isalpha()
        and 2 * sum(word.islower() for word in nearby) >= len(nearby) - 1
        and not _in_noun_phrase(words[max(0, at - MOST_MODIFIERS - 1) : at], wordnet)
    )


def _expects_verb(before: Sequence[str], plural: bool, wordnet: WordNet) -> bool:
    """Whether the words before end in a subject, an auxiliary or "to", adverbs aside."""
    before = [word for word in before if word not in ADVERBS] or ["."]
    if plural:
        return before[-1] in SINGULAR_SUBJECTS
    return before[-1] in BEFORE_BARE_VERB or before[-1] == "who" or before[-2:] == ["let", "'s"]


def _in_noun_phrase(before: Sequence[str], wordnet: WordNet) -> bool:
    """Whether a determiner and modifiers come before: "my old Casio", but not "my kids"."""
    for word in reversed(before):
        if word in DETERMINERS or word in WEAK_DETERMINERS:
            return True
        if word in wordnet.adjectives or word == "-":
            continue
        is_subject = word in wordnet.agents or word.endswith("s") or word in wordnet.plurals
        if is_subject or not _is_content(word):
            return False
    return False


def _is_content(word: str) -> bool:
    return word.isalnum() and word not in FUNCTION_WORDS
