import pytest

from models.possession.pairs import labelled_pairs
from models.possession.tokens import Span
from stores.errors import InputError
from stores.tables import read_table

ROW = {"post_id": "a", "text": "Carl's Car is my car", "possessee": "car", "existence": "yes"}


def read(**changes):
    return labelled_pairs(read_table("pairs", [ROW | changes]))[:2]


def test_a_possessee_is_at_its_start_or_else_its_first_whole_word():
    assert read()[0].spans == [Span("car", 7)]
    assert read(start=17)[0].spans == [Span("car", 17)]


def test_labels_are_read_as_people_and_spreadsheets_write_them():
    _, labels = read(existence=" YES", type="Control", before=True, during=0, after="n", interest="interest_yes")
    assert [values[0] for values in labels.values()] == [0, 1, 0, 1, 1, 0]
    _, labels = read(existence="no", before="no")
    assert [values[0] for values in labels.values()] == [1, -1, -1, -1, -1, -1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": 8}, "row 1: .* at character 7 .* start says 8"),
        ({"possessee": "bike"}, "not in the text"),
        ({"possessee": None}, "no possessee"),
        ({"existence": "maybe"}, "column existence: 'maybe' is not a label"),
        ({"existence": "never", "type": "control"}, "type is control, but existence is never"),
    ],
)
def test_a_wrong_row_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)
