import json

import pytest

from stores.errors import InputError

USERS = {"users": [{"id": "7", "username": "ann"}]}


def old(number, text, **fields):
    mentions = [{"screen_name": word[1:]} for word in text.split() if word.startswith("@")]
    tweet = {"id_str": str(number), "text": text, "user": {"screen_name": "ann"}}
    return tweet | {"entities": {"user_mentions": mentions}} | fields


def new(number, text, **fields):
    return {"data": [{"id": str(number), "text": text, "author_id": "7"} | fields], "includes": USERS}


@pytest.fixture
def tweets(read):
    return lambda *lines: read("\n".join(map(json.dumps, lines)), "t.jsonl", format="twitter")


REPLY = {"in_reply_to_status_id": 9, "in_reply_to_screen_name": "Bo"}
NEW_REPLY = {"referenced_tweets": [{"type": "replied_to", "id": "9"}]}


@pytest.mark.parametrize(
    ("line", "mentions"),
    [
        (old(1, "@Bo @cy ask @dee", **REPLY), ["dee"]),
        (old(1, "@Bo @cy look", **REPLY, display_text_range=[4, 12]), ["cy"]),
        (old(1, "@Bo @cy look", **REPLY, display_text_range=[0, 12]), []),
        (old(1, "@cy look", **REPLY, display_text_range=[0, 8]), ["cy"]),
        (old(1, "@Bo thanks @Bo", **REPLY), ["bo"]),
        (old(1, "@Bo hello", **REPLY | {"in_reply_to_status_id": None}), ["bo"]),
        (new(1, "@Bo @cy ask @dee.Thanks", **NEW_REPLY), ["dee"]),
        (new(1, "@Bo yes", **NEW_REPLY, entities={"mentions": [{"username": "Bo"}]}), []),
        (new(1, "@Bo yes", conversation_id="9"), []),
        (new(1, "@Bo hello", conversation_id="1", in_reply_to_user_id="8"), ["bo"]),
    ],
)
def test_the_handles_that_a_reply_is_given_are_no_mentions(tweets, line, mentions):
    assert tweets(line)["mentions"] == [mentions]


def test_truncated_tweets_are_left_out_and_counted(tweets, said):
    table = tweets(old(1, "cut…", truncated=True), old(2, "cut…", truncated=True), old(2, "whole"))
    assert table["text"] == ["whole"] and "1 truncated tweets" in said.text
    with pytest.raises(InputError, match=r"no posts, only 1 truncated .*tweet_mode=extended"):
        tweets(old(1, "cut…", truncated=True))


@pytest.mark.parametrize("order", [1, -1])
def test_only_the_last_version_of_an_edited_tweet_is_kept(tweets, said, order):
    lines = [
        new(9, "first @bo", edit_history_tweet_ids=["9"]),
        new(10, "second @cy", edit_history_tweet_ids=["9", "10"]),
        old(20, "first"),
        old(21, "second", edit_history={"initial_tweet_id": "20", "edit_tweet_ids": ["20", "21"]}),
    ]
    assert sorted(tweets(*lines[::order]).ids) == ["10", "21"] and "2 earlier versions" in said.text


def test_a_withheld_user_costs_only_their_tweets(tweets, said):
    table = tweets(
        new(1, "kept"),
        new(2, "x", author_id="8"),
        {"data": new(3, "x")["data"], "errors": [{"resource_id": "7"}]},
        {"id": "4", "text": "x", "author": {}},
        old(5, "This Tweet from @ann has been withheld in Germany.", withheld_in_countries=["DE"]),
        old(6, "kept", withheld_in_countries=["DE"]),
        {"user_withheld": {"id": 8}},
    )
    assert table.ids == ["1", "6"] and "4 tweets that are withheld" in said.text


@pytest.mark.parametrize("start", ["window.YTD.tweets.part0 = ", ""])
def test_an_account_archive_is_named(read, start):
    with pytest.raises(InputError, match="Twitter account archive"):
        read(start + json.dumps([{"tweet": {"id_str": "1"}}], indent=2), "tweets.js", format="twitter")


def test_a_huge_character_number_is_one_unknown_character(tweets):
    assert tweets(old(1, f"a &#{'9' * 4400}; &#{'0' * 4400}65;"))["text"] == ["a \ufffd A"]
