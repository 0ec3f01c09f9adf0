import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.cqa.text import MAX_CHARACTERS, clean, split
from models.text.words import is_english


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<p>one</p><p>t<b>w</b>o &amp; three</p>", "one two & three"),
        ('see <A HREF="https://a.example/x">this</A><br/><img src="b.png" alt="c">', "see this"),
        ("at https://a.example/x?y=1 or www.b.example", "at <url> or <url>"),
        ("if a <b and c> d use List<int>", "if a <b and c> d use List<int>"),
        ("<code>&lt;div&gt;</code><!-- language: html -->", "<div>"),
        ("https://a.example/xを見て", "<url> を見て"),
    ],
)
def test_clean(text, expected):
    assert clean(text) == expected


def test_japanese_is_split_into_words_beside_other_scripts():
    assert split(clean("ＭｙＳＱＬに接続できません https://a.example")) == [
        "mysql",
        "に",
        "接続",
        "でき",
        "ませ",
        "ん",
        "<url>",
    ]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.sampled_from("<>/=ap &;#1猫がー\n\0") | st.characters()))
def test_any_text_gives_words_without_spaces(text):
    assert all(word and " " not in word for word in split(clean(text)))


def test_a_huge_unclosed_tag_is_cut():
    assert len(clean("<a " + "b= " * 300_000)) == MAX_CHARACTERS


def test_language_decides_the_encoder():
    english, japanese = "How do I brew this at home?", "この花の名前を教えてください"
    german = "Ich habe gestern ein neues Fahrrad gekauft und weiss nicht wie man die Kette richtig pflegt"
    assert is_english([english] * 99 + [japanese])
    assert not is_english([english, japanese])
    assert not is_english([german])
