"""Other platforms' ways of writing mentions and naming columns."""

import pytest

from models.text.words import strip_handles
from stores.errors import InputError
from stores.tables import import_table, imported_table, read_table
from stores.tables.mentions import handles
from stores.tables.remembered import TrainingColumns, column_record


@pytest.mark.parametrize(
    ("written", "users"),
    [
        ("_u/al_b_", ["al_b"]),
        ("__@al__", ["al"]),
        ("[USER=123]@Al Smith[/USER]", ["al smith"]),
        ('[QUOTE="al, post: 1, member: 5"][/QUOTE]', []),
        ("@**Al Smith|7**", ["al smith"]),
        ("@[Al Smith](123)", ["al smith"]),
        ('<at id="0">Al Smith</at>', ["al smith"]),
        ("[~al]", ["al"]),
        ("@_al_", ["_al_"]),
    ],
)
def test_a_mention_is_read_whole_and_leaves_no_trace(written, users):
    assert handles(f"ask {written} today") == users and strip_handles(f"ask {written} today") == "ask today"


@pytest.mark.parametrize("name", ["create_at", "date_unixtime", "taken_at", "origin_server_ts", "message_date"])
@pytest.mark.parametrize("ours", ["absent", "empty", "in the first records"])
def test_a_time_under_another_name_is_not_passed_over(name, ours):
    rows = [{"post_id": number, "author": "a", "text": "x", name: "2024-01-31"} for number in range(2)]
    if ours == "empty":
        rows = [row | {"created_at": ""} for row in rows]
    elif ours != "absent":
        rows[0]["created_at"] = rows[0].pop(name)
    with pytest.raises(InputError, match=f"created_at={name}"):
        read_table("posts", rows)


@pytest.mark.parametrize("header", ["id,body,user", "post_id,body,user"])
def test_a_second_header_with_other_names_is_refused(header, tmp_path):
    (tmp_path / "posts.csv").write_text(f"post_id,author,text\n1,a,x\n{header}\n2,y,b\n")
    with pytest.raises(InputError, match="second header"):
        read_table("posts", tmp_path / "posts.csv")


@pytest.mark.parametrize("odd", [2024, float("nan")])
def test_one_number_does_not_hide_tags_that_are_joined_by_spaces(odd):
    rows = [
        {"question_id": n, "text": "x", "categories": tags} for n, tags in enumerate(["a b", "a", "b c", "c a", odd])
    ]
    with pytest.raises(InputError, match="several categories"):
        read_table("questions", rows)


def test_a_few_later_posts_keep_the_home_server_of_the_earlier_ones(tmp_path):
    def post(number, author, user):
        link = f'<a href="https://h.example/@{user}" class="u-url mention">@<span>{user}</span></a>'
        return {"post_id": number, "author": author, "text": link}

    import_table("posts", [post(1, "al", "bo"), post(2, "bo", "al")], tmp_path)
    import_table("posts", [post(5, "al", "bo") | {"mentions": "bo"}], tmp_path)  # these need no server, but keep it
    import_table("posts", [post(3, "al", "cy")], tmp_path)
    table = imported_table("posts", tmp_path)
    assert table["mentions"] == [["bo"], ["al"], ["bo"], ["cy"]]
    assert TrainingColumns(**column_record(table)).read("posts", [post(4, "al", "bo")])["mentions"] == [["bo"]]
