"""Every sh and python block of the manual runs, on tiny data with tiny networks. runner.py has the rules."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from tests.docs import runner
from tests.docs.pages import PAGES, code_blocks, shell_commands
from tests.docs.tiny_hub import write_tiny_hub


@pytest.fixture(scope="module")
def failure_of(tmp_path_factory):
    """All pages run in one further process, so that torch loads once and no other test gets the tiny networks."""
    root = tmp_path_factory.mktemp("docs")
    folder = root / "work"
    template = root / "template"
    write_tiny_hub(root / "hub")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, runner.environment(root / "hub")):  # the first job starts the process
            process.submit(runner.make_template, folder, template).result()
        yield lambda page: process.submit(runner.failure_of_page, page, folder, template).result()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, failure_of):
    failure = failure_of(page)
    assert not failure, failure


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("```sh\npool5 train camn --data absent.csv\n```", "Error: "),
        ("```sh\npool5 extract --images crawl --device cuda --sotre store\n```", "No such option"),
        ("```sh\npool5 train camm --preset paper\n```", "'camm' is not one of"),
        ("```sh\ncat absent.csv\n```", "No such file"),
        ("```sh\nfrobnicate\n```", "Add this command"),
        ("```python\nfrom stores import FeatureShop\n```", "ImportError"),
    ],
)
def test_a_wrong_example_fails(block, message, failure_of, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(block)
    assert message in failure_of(page)


def test_a_block_is_split_into_whole_commands():
    commands = ["ls  # a remark", "cat > a <<'END'\npool5\n\nEND", "for a in 1 2; do\n  ls\ndone", "ls \\\n-l"]
    block = "# a comment\n" + "\n\n".join(commands) + "\n"
    assert shell_commands(block) == [*commands[:3], "ls  -l"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_is_marked_and_none_imports_from_tests(page):
    for block in code_blocks(page):
        where = f"{page.name}:{block.line}"
        if block.language not in ("sh", "python", "text"):
            assert not re.search(r"(?m)^(\$ )?pool5 |^from \S+ import ", block.code), f"Mark {where} as sh or python"
        assert not re.search(r"(?m)^(from|import) tests\b", block.code), f"{where} imports from tests/"
