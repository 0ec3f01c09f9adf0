"""What several test files share: running a command, and looking into a store."""

from click.testing import CliRunner

import cli
from stores import FeatureStore
from stores.keys import content_hash
from tests.builders import keys_in
from tests.pipeline.pictures import jpeg

KEYS = [content_hash(jpeg(number)) for number in range(12)]


def command(*arguments, **options):
    """Run `pool5 ...` in this process. An exception that would print a traceback is raised."""
    return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False, **options)


def outcomes(root):
    """By path, the status and the kind of reason."""
    rows = FeatureStore(root).catalog().to_pylist()
    return {row["path"]: (row["status"], (row["reason"] or "").partition(":")[0]) for row in rows}


def held(root):
    """The numbers of the pictures that have features, where picture n is `jpeg(n)`."""
    return sorted(KEYS.index(key) for key in keys_in(FeatureStore(root).arrays("resnet50")))


def everything(root):
    """The bytes of every file in a folder."""
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
