"""The records of a PAX header."""

import tarfile

import pytest

from tests.pipeline.inputs.containers import outcomes, plain_tar, tar
from tests.pipeline.pictures import jpeg


def after_pax_header(records, name, data):
    """A tar whose first member has these PAX records, and whose second is an ordinary picture."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    info.pax_headers = records
    return info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512) + plain_tar({"next.jpg": jpeg(1)})


def test_a_name_may_hold_a_line_break(tmp_path):
    files = {"café\nat night.jpg": jpeg(0), "café\nat noon.jpg": jpeg(1)}
    assert outcomes(tmp_path, "a.tar", tar(files, format=tarfile.PAX_FORMAT)) == files


def test_a_line_of_a_comment_is_no_record(tmp_path):
    data = after_pax_header({"comment": "cropped\n1 path=other.jpg\n2 size=7"}, "a.jpg", jpeg(0))
    assert outcomes(tmp_path, "a.tar", data) == {"a.jpg": jpeg(0), "next.jpg": jpeg(1)}


@pytest.mark.parametrize(
    ("name", "records"),
    [
        ("a.jpg", {"GNU.sparse.size": "99999"}),
        ("GNUSparseFile.0/a.jpg", {"GNU.sparse.size": "99999", "GNU.sparse.name": "a.jpg"}),
        ("GNUSparseFile.0/a.jpg", {"GNU.sparse.realsize": "99999", "GNU.sparse.name": "a.jpg"}),
    ],
)
def test_a_sparse_member_is_refused_and_never_read_without_its_holes(name, records, tmp_path):
    found = outcomes(tmp_path, "a.tar", after_pax_header(records, name, jpeg(0)))
    assert found == {"a.jpg": "unsupported format: sparse member", "next.jpg": jpeg(1)}
