import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.possession.finder import Finder, FinderConfig
from models.possession.tokens import Span, tokenize
from stores.errors import InputError


@pytest.fixture(scope="module")
def finder():
    return Finder()


def found(finder, text):
    return [span.text for span in finder.find(text)]


@pytest.mark.parametrize(
    ("text", "possessees"),
    [
        ("I miss being on my bike", ["bike"]),
        ("Borrowed a jacket for my weekend", ["jacket"]),
        ("My cutest bag ever", ["bag"]),
        ("I love the baby's sunglasses", ["sunglasses"]),
        ("These boots are mine", ["boots"]),
        ("i’m playing guitar", ["guitar"]),
        ("Im loving the new guitar", ["guitar"]),
        ("ive got a bike", ["bike"]),
        ("Give me that fork", ["fork"]),
        ("I dropped my cell phone", ["cell phone"]),
        ("I own two cell-phones and a T shirt", ["cell-phones", "T shirt"]),
        ("MY KNIVES, SCARVES AND BOXES", ["KNIVES", "SCARVES", "BOXES"]),
        ("My car's in the shop so I took the #bicycle", ["car", "bicycle"]),
        ("🚲 I sold my bike to buy a bike", ["bike", "bike"]),
        ("I can open a can", ["can"]),
        ("My blue hoodie", ["hoodie"]),
        ("I lost my remote again.", ["remote"]),
        ("I saw @bike at https://example.com/guitar", []),
        ("Off the top of my head, I support action", []),
        ("I thank Mike for my Jeep", ["Jeep"]),
        ("She sold her bike", []),
        ("", []),
    ],
)
def test_finds_objects_in_first_person_posts(finder, text, possessees):
    assert found(finder, text) == possessees


@pytest.mark.parametrize(
    "text",
    [
        "I watch the news",
        "I can't wait to watch #Vertigo",
        "Watch me dance",
        "Watch this, my friends",
        "My kids watch cartoons",
        "My dad watches football",
        "My brother and I always watch it",
        "I don't really watch sports",
        "I let her watch the game",
        "I eat and watch films",
        "Let's watch my favourite",
        "I made my son watch it",
        "My cat watches.",
        "I saw the whole town watch the parade",
        "Tom watches me",
        "I spoke, I saw, I led",
        "I bike to work",
        "I'll dress up",
        "Bag the groceries for me",
    ],
)
def test_verbs_are_not_possessees(finder, text):
    assert found(finder, text) == []


@pytest.mark.parametrize(
    "text",
    [
        "I lost my watch the other day",
        "I love this watch!",
        "I got a new watch",
        "My old Casio watch still runs",
        "I wear my dad's watch",
        "New watch for me",
        "I collect watches.",
        "I watch the time on my watch",
    ],
)
def test_watch_as_a_noun_is_one(finder, text):
    assert [span.start for span in finder.find(text)] == [text.rindex("watch")]


@pytest.mark.parametrize("noun", ["fan", "filter", "launch", "mini", "release", "safe"])
def test_the_papers_exclusions_cover_plurals(noun):
    text = f"My {noun}, my {noun}{'es' if noun == 'launch' else 's'}."
    assert found(Finder(FinderConfig(rare_senses=True)), text) == []
    assert len(found(Finder(FinderConfig(rare_senses=True, excluded_nouns=())), text)) == 2


def test_roots_and_the_first_person_filter_are_settings():
    config = FinderConfig(roots=("furniture.n.01", "dog.n.01"), first_person=False)
    assert Finder(config).find("A poodle, a bike, a sofa") == [Span("poodle", 2), Span("sofa", 20)]


def test_an_unknown_root_suggests_a_synset():
    with pytest.raises(InputError, match=r"'vehicle' .* vehicle\.n\.01"):
        Finder(FinderConfig(roots=("vehicle",)))


def test_tokens_are_split_as_in_glove():
    assert [token.text for token in tokenize("I don't #bike.")] == ["I", "do", "n't", "#", "bike", "."]


PIECES = ["my", "İ", " ", "\n", "-", "bike", "cell", "phone", "'s", "🚲", "watch", "#", "é"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_spans_point_at_their_text_and_never_overlap(finder, text):
    end = 0
    for span in finder.find("I " + text):
        assert span.start >= end
        assert ("I " + text)[span.start : span.end] == span.text
        end = span.end
