import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from pipeline.tags.vocabulary import DEFAULT, Settings, Vocabulary
from pipeline.tags.vocabulary.own import MAX_LABELS, Entry, read_labels
from stores import InputError, Pool5Error


def unit(vectors):
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def toy(labels, parents=None, kinds=None, **settings):
    """Each label has an axis of its own, so an image's coordinates are its matches."""
    count = len(labels)
    return Vocabulary(
        labels=labels,
        mids=[None] * count,
        embeddings=np.eye(count, 768, dtype=np.float32),
        priors=np.zeros(count, np.float32),
        parents=np.array(parents or range(count), np.int32),
        kinds=np.array(kinds or [0] * count, np.int32),
        centre=np.zeros(768, np.float32),
        settings=Settings(**settings),
    )


def ranking(vocabulary, logits):
    image = np.zeros((1, 768), np.float16)
    image[0, : len(logits)] = np.array(logits) / vocabulary.settings.scale
    return vocabulary.tag(image)["labels"][0].as_py()


@pytest.fixture(scope="module")
def default():
    return Vocabulary.load(DEFAULT)


@pytest.fixture(scope="module")
def images():
    return unit(np.random.default_rng(0).standard_normal((700, 768))).astype(np.float16)


def test_default_is_large_with_a_mid_for_each_label(default):
    assert len(set(default.labels)) == len(set(default.mids)) == len(default.labels) >= 2000
    assert all(re.fullmatch(r"/[mg]/\w+", mid) for mid in default.mids)
    assert {"screenshot", "text", "selfie", "internet meme"} <= set(default.labels)
    assert DEFAULT.stat().st_size < 5_000_000


def test_default_guesses_nothing_sensitive(default):
    sensitive = """afro asian caucasian tribe geisha sari turban hijab burqa skullcap nun monk priest pope rabbi prayer
        worship religion mosque synagogue church patient disease cancer depression injury disability wheelchair
        hospital x-ray pregnancy obesity gay lesbian pride transgender man woman boy girl gorilla ape chimpanzee"""
    assert not set(sensitive.split()) & {word for label in default.labels for word in label.split()}


def test_rows_have_ten_distinct_tags_best_first(default, images):
    table = pa.table(default.tag(images))
    assert table.schema.types == [pa.list_(pa.string()), pa.list_(pa.float32()), pa.list_(pa.string())]
    mids = dict(zip(default.labels, default.mids, strict=True))
    for row in table.to_pylist():
        assert len(set(row["labels"])) == 10
        assert row["mids"] == [mids[label] for label in row["labels"]]
        assert [1, *row["scores"], 0] == sorted([1, *row["scores"], 0], reverse=True)


def test_tags_do_not_depend_on_the_batch(default, images):
    together = pa.table(default.tag(images))
    random = np.random.default_rng(1)
    for size in (0, 1, 1, 2, 7, 65, 513):
        rows = random.permutation(len(images))[:size]
        assert pa.table(default.tag(images[rows])).equals(together.take(rows))


def test_a_saved_copy_is_the_same_file_and_keeps_its_settings(default, images, tmp_path):
    default.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == DEFAULT.read_bytes()
    other = replace(default, settings=Settings(top=3, centring=1))
    other.save(tmp_path / "other")
    assert Vocabulary.load(tmp_path / "other").tag(images) == other.tag(images)


def test_a_cut_file_is_an_error(tmp_path):
    (tmp_path / "cut").write_bytes(DEFAULT.read_bytes()[:100_000])
    with pytest.raises(Pool5Error, match="not a readable tag vocabulary"):
        Vocabulary.load(tmp_path / "cut")


def test_plain_word_then_setting_instead_of_breeds():
    labels, logits = ["dog", "beagle", "hound", "pug", "cat", "lawn"], [7, 12, 11, 10, 2, 8]
    assert ranking(toy(labels), logits) == ["beagle", "hound", "pug", "lawn", "dog", "cat"]
    shaped = toy(labels, [0, 0, 0, 0, 4, 5], [0, 0, 0, 0, 0, 1], lift=1, family_cost=2)
    assert ranking(shaped, logits)[:3] == ["dog", "beagle", "lawn"]


def test_a_synonym_gives_way():
    vocabulary = toy(["sofa", "couch", "lamp", *"abcdef"], synonym_cost=4, synonym_floor=0.4)
    vocabulary.embeddings[1] = unit(vocabulary.embeddings[0] + 0.3 * vocabulary.embeddings[1])
    assert ranking(vocabulary, [10, 0, 8])[:3] == ["sofa", "lamp", "couch"]


def test_a_thing_that_fits_the_setting_beats_its_look_alike():
    labels, kinds = ["cigarette", "chimney", *"abcde", "rooftop"], [0] * 7 + [1]
    plain, helped = toy(labels, kinds=kinds), toy(labels, kinds=kinds, context=4)
    for vocabulary in (plain, helped):
        vocabulary.embeddings[7] = unit(vocabulary.embeddings[7] + 0.5 * vocabulary.embeddings[1])
    assert [ranking(vocabulary, [10, 9])[0] for vocabulary in (plain, helped)] == ["cigarette", "chimney"]


def test_matching_every_label_alike_raises_no_score():
    vocabulary = toy([*"abcd"], baseline=1)
    images = np.zeros((2, 768), np.float32)
    images[:, 0] = 0.125
    images[1, :4] += 0.25
    first, second = vocabulary.tag(images)["scores"].to_pylist()
    assert first == second and first[0] > first[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "red fox\ncafé\n"),
        ("a.TXT", "\ufeff# Animals\r\n\r\n  red\u00a0 fox \r\ncafé\r\nRed Fox"),
        ("a", "red fox\rcafé"),
        ("a.txt", "Label\nred fox\ncafé\n"),
        ("a.txt", "labels\nred fox\ncafé\n"),
        ("a.txt", "note\tlabel\nx\tred fox\ny\tcafé\n"),
        ("a.csv", "My labels\n\nNote;LABEL\n1;red fox\n;\n2;café\n"),
        ("a.jsonl", '{"label": "red fox"}\n{"label": "café"}\n'),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labels(tmp_path / name) == [Entry("red fox", None, "red fox"), Entry("café", None, "café")]


def test_a_table_gives_mids_and_phrases(tmp_path):
    (tmp_path / "a.csv").write_text("label,mid,phrase\ncrane,/m/1,construction crane\n#sunset,,\n")
    assert read_labels(tmp_path / "a.csv") == [("crane", "/m/1", "construction crane"), ("#sunset", None, "#sunset")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "holds no labels"),
        ("a.txt", b"cat, dog, bird\n", "several values on one line"),
        ("a.txt", b"cat\t/m/1\ndog\t/m/2\n", "several values on one line"),
        ("a.txt", "cat\n".encode("utf-16"), "not UTF-8"),
        ("a.txt", "cat\n".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", b"cat\ndog\n", "no column named label"),
        ("a.csv", b"label,mid\ncat,/m/1\nCat,/m/2\n", "twice"),
        pytest.param("a.txt", b"".join(b"%d\n" % n for n in range(MAX_LABELS + 1)), "limit is 50,000", id="many"),
        ("a.txt", None, "Cannot read"),
    ],
)
def test_bad_label_files_name_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / name)
