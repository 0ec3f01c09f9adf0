"""Tells "my watch" from "I watch" by the neighbouring words and WordNet's part-of-speech counts."""

from collections.abc import Sequence

from models.possession.wordnet import WordNet


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


DETERMINERS = _word_set("a an the my your ur his its our their another every whose")
# These also stand alone before a verb: "let her watch it", "people that watch it".
WEAK_DETERMINERS = _word_set("her this that these those some any no each which what one two three 's")
SINGULAR_SUBJECTS = _word_set("he she it who everyone everybody someone somebody nobody anyone")
BEFORE_BARE_VERB = _word_set(
    "i we you u they ya me us him them to will would can cannot could shall should may might must "
    "do does did n't not dont cant wont didnt 'll 'd gonna wanna gotta lets please pls go come"
)
ADVERBS = _word_set("always never often just still also even ever sometimes only rather better again really")
OBJECT_OPENERS = DETERMINERS | _word_set("me you him her it us them this that these those out up how what")
PREPOSITIONS = _word_set("of for with without in on at by from about like into over under than as")
OTHER_FUNCTION_WORDS = _word_set(
    "and or but so if then when while because there here now too very well back mine yours "
    "am is are was were be been has have had 'm 're 've"
)
FUNCTION_WORDS = (
    DETERMINERS | WEAK_DETERMINERS | SINGULAR_SUBJECTS | BEFORE_BARE_VERB | ADVERBS
    | OBJECT_OPENERS | PREPOSITIONS | OTHER_FUNCTION_WORDS
)  # fmt: skip
CLAUSE_OPENERS = _word_set("and then . ! ?")
SKIPPED_MARKS = _word_set('# " “')  # they can stand between a determiner and its noun
TEXT_EDGE = "."  # stands for the word before the first, or after the last
MOST_MODIFIERS = 4  # between a determiner and its noun
NEARBY_WORDS = 3  # on either side of a name


def is_noun(words: Sequence[str], position: int, length: int, lemma: str, wordnet: WordNet) -> bool:
    """Whether the `length` words at this position, which are a form of `lemma`, are used as a noun."""
    end = position + length
    before = [word for word in _words_before(words, position) if word not in SKIPPED_MARKS]
    previous = before[-1] if before else TEXT_EDGE
    following = words[end] if end < len(words) else TEXT_EDGE
    phrase = "".join(words[position:end])
    is_plural = phrase != lemma and phrase.endswith("s")

    if words[position] in FUNCTION_WORDS:
        return lemma == "can" and previous in DETERMINERS
    if lemma in wordnet.mostly_modifiers:
        return _in_noun_phrase(before, wordnet) and not _is_content_word(following)
    if lemma not in wordnet.verbs or previous in DETERMINERS:
        return True

    # From here on, the word can be a verb too.
    if _expects_verb(before, is_plural):
        return False
    takes_object = following in OBJECT_OPENERS or following.startswith("@")
    if lemma not in wordnet.mostly_verbs:
        return is_plural or not (takes_object and previous in CLAUSE_OPENERS)

    # From here on, the word is usually a verb.
    if previous in wordnet.adjectives and previous not in FUNCTION_WORDS:
        return True
    if takes_object or previous in wordnet.agents:
        return False
    # A bare plural after a preposition or a verb is a noun too: "I collect watches".
    is_bare_plural = is_plural and (previous in PREPOSITIONS or not _is_content_word(following))
    return is_bare_plural or _in_noun_phrase(before, wordnet)


def is_name(cased_words: Sequence[str], words: Sequence[str], position: int, wordnet: WordNet) -> bool:
    """Whether this is a capitalised singular with no determiner, among lower-case words: "I thank Mike"."""
    word = cased_words[position]
    if not word.istitle() or word.endswith("s"):
        return False
    follows_a_word = position > 0 and cased_words[position - 1].isalpha()
    if not follows_a_word:
        return False
    window = cased_words[max(0, position - NEARBY_WORDS) : position + NEARBY_WORDS + 1]
    nearby = [other for other in window if other.isalpha()]
    others_are_mostly_lower_case = sum(other.islower() for other in nearby) >= (len(nearby) - 1) / 2
    return others_are_mostly_lower_case and not _in_noun_phrase(_words_before(words, position), wordnet)


def _words_before(words: Sequence[str], position: int) -> Sequence[str]:
    """Enough of them to hold a determiner and its modifiers."""
    return words[max(0, position - MOST_MODIFIERS - 1) : position]


def _expects_verb(before: Sequence[str], is_plural: bool) -> bool:
    """Whether the words before end in a subject, an auxiliary or "to". Adverbs are passed over."""
    before = [word for word in before if word not in ADVERBS]
    previous = before[-1] if before else TEXT_EDGE
    if is_plural:  # as a verb, it is the third person singular
        return previous in SINGULAR_SUBJECTS
    return previous in BEFORE_BARE_VERB or previous == "who" or before[-2:] == ["let", "'s"]


def _in_noun_phrase(before: Sequence[str], wordnet: WordNet) -> bool:
    """Whether the words before are a determiner and modifiers: "my old Casio", but not "my kids"."""
    for word in reversed(before):
        if word in DETERMINERS or word in WEAK_DETERMINERS:
            return True
        if word in wordnet.adjectives or word == "-":
            continue
        is_subject = word in wordnet.agents or word.endswith("s") or word in wordnet.plurals
        if is_subject or not _is_content_word(word):
            return False
    return False


def _is_content_word(word: str) -> bool:
    return word.isalnum() and word not in FUNCTION_WORDS
