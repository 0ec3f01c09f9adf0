"""The same posts, as each platform exports them, give the model the same texts, users and mentions."""

import time

import pytest

from models.camn.history import History, mentions_of
from models.text.words import KnownUsers, strip_handles
from stores.tables import read_table
from stores.tables.mentions import handles

SERVERS = {"al": "home.example", "jo_smith": "home.example", "rep_huffman": "two.example"}
POSTS = [
    ("al", "Thanks {}, and {}'s team & all!", ["jo_smith", "rep_huffman"]),
    ("jo_smith", "{} see this. With {}.", ["al", "jo_smith"]),
    ("rep_huffman", "Nobody today", []),
]


def mastodon(name):
    link = f'<a href="https://{SERVERS[name]}/@{name}" class="u-url mention">@<span>{name}</span></a>'
    return f'<span class="h-card" translate="no">{link}</span>'


def account(name):
    return f"{name}@{SERVERS[name]}"


def bluesky(name):
    return name.replace("_", "-") + ".bsky.social"


def dotted(name):
    return name.replace("_", ".")


# How a user is named in a column, how in a text, and what surrounds the text.
FORMS = {
    "mastodon": (account, mastodon, "<p>{}</p>"),
    "mastodon at home": (lambda name: account(name).removesuffix("@home.example"), mastodon, "<p>{}</p>"),
    "mastodon source": (account, lambda name: "@" + account(name), "{}"),
    "bluesky": (bluesky, lambda name: "@" + bluesky(name), "{}"),
    "discourse": (dotted, lambda name: f'<a class="mention" href="/u/{dotted(name)}">@{dotted(name)}</a>', "<p>{}</p>"),
    "discourse source": (dotted, lambda name: "@" + dotted(name), '[quote="al, post:1, topic:2"]{}[/quote]'),
    "reddit": (str, lambda name: "u/" + name.replace("_", "\\_"), "{}"),
    "reddit link": (str, lambda name: f"[/u/{name}](https://www.reddit.com/user/{name}/)", "{}"),
    "reddit html": (str, lambda name: f'&lt;a href="/u/{name}"&gt;u/{name}&lt;/a&gt;', "&lt;p&gt;{}&lt;/p&gt;"),
    "slack": (str, lambda name: f"<@{name}|{name}>", "{}"),
}


@pytest.mark.parametrize("has_column", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_platform_gives_the_plain_tables_rows(form, has_column):
    named, written, frame = FORMS[form]
    rows = [
        {"post_id": i, "author": named(author), "text": frame.format(text.format(*map(written, users)))}
        | ({"mentions": [*map(named, users)]} if has_column else {})
        for i, (author, text, users) in enumerate(POSTS)
    ]
    table = read_table("posts", rows)
    assert History.of(table).texts(table) == ["Thanks , and 's team & all!", "see this. With .", "Nobody today"]
    assert mentions_of(table) == [[named("jo_smith"), named("rep_huffman")], [named("al")], []]


@pytest.mark.parametrize(
    "written",
    [
        "dog@one.example",
        "dog.bsky.social",
        "@ dog",
        "@<span>dog</span>",
        "bsky.app/profile/dog.bsky.soc...",
        "reddit.com/u/dog",
        "twitter.com/dog",
        "[Mr Dog](https://twitter.com/dog)",
        '<a href="https://one.example/profile/7">Mr Dog</a>',
        "<a class='userinfo mention' href='https://one.example/7'>Mr Dog</a>",
        '<aside class="quote" data-username="dog"><div class="title"><img src="a"> dog:</div><blockquote>',
    ],
)
def test_a_user_is_removed_however_they_are_written_or_linked(written):
    users = KnownUsers(["dog@one.example", "dog.bsky.social"])
    assert strip_handles(f"hello {written} there", users) == "hello there"


def test_other_words_stay():
    text = (
        'A dog, <a href="https://m.example/tags/x" class="mention hashtag">#<span>Farm</span></a> [bill](https://b.c/d)'
    )
    assert strip_handles(f"{text} @ 5 a < b", KnownUsers(["dog"])) == "A dog, #Farm bill @ 5 a < b"


@pytest.mark.parametrize(
    ("text", "users"),
    [
        ("@rep.huffman, @rep.lee. @jo-smith--yes", ["rep.huffman", "rep.lee", "jo-smith"]),
        ("@al@one.example and @al@two.example.", ["al@one.example", "al@two.example"]),
        ("@xn--caf-dma.example @josé.garcía", ["xn--caf-dma.example", "josé.garcía"]),
        ("u/Al, /u/-jo--b- menu/item u/[deleted]", ["al", "-jo--b-"]),
        ("<code>@Override</code> `@home` ```\n@cache\n``` @al", ["al"]),
    ],
)
def test_handles_are_read_whole(text, users):
    assert handles(text) == users


def test_a_deleted_account_is_nobody(world):
    question = {"question_id": 1, "text": "x", "author": "[deleted]"}
    for answerers, expected in [("[deleted]", []), ("[deleted]|u/Al|[removed]", ["al"])]:
        table = read_table("questions", [question | {"answerers": answerers}])
        assert (table["author"], table["answerers"]) == ([None], [expected])

    posts = [post | {"author": "[deleted]"} if i % 2 else post for i, post in enumerate(world.posts)]
    run = world.train(posts=[post | {"mentions": [*handles(post["text"]), "[deleted]"]} for post in posts], epochs=1)
    nobody, stranger = (run.predict([world.new_posts[0] | {"author": name}], top=99) for name in ("[deleted]", "new"))
    assert nobody == stranger and not any("deleted" in user for user in nobody[0]["users"])
    assert "counted" in run.evaluate(posts[1::2]).counts and run.evaluate(posts[1::2]).counts["counted"] == 0


@pytest.mark.parametrize(
    "piece", ["<a href=x>", "[a](/", "a.", "@a-", "@-", "-", "u/-", "<code>", "`", "@ ", "[quote="]
)
def test_a_long_text_of_unclosed_markup_is_read_in_linear_time(piece):
    started = time.process_time()
    text = "@ /" + piece * (100_000 // len(piece))
    handles(text)
    assert isinstance(strip_handles(text, KnownUsers(["a.b"])), str) and time.process_time() - started < 3
