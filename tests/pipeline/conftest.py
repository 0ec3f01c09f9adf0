"""Fixtures for the pipeline's tests."""

import functools
import textwrap

import pytest

import pipeline
from pipeline.execution import processes
from tests.pipeline.pictures import jpeg, write, write_tiny_weights


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return write_tiny_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def crawl(tmp_path):
    return write(tmp_path / "crawl", {f"{number}.jpg": jpeg(number) for number in range(6)})


@pytest.fixture
def extract(tmp_path, tiny_weights):
    """`pipeline.extract` with tiny networks, into tmp_path/store."""
    options = {"store": tmp_path / "store", "features": "resnet50", "weights": tiny_weights, "device": "cpu"}
    return functools.partial(pipeline.extract, quiet=True, **options)


@pytest.fixture
def in_workers(monkeypatch):
    """Give it code for the worker processes to run first, as no patch made here reaches them. "" undoes it."""
    program = processes.PROGRAM
    return lambda code: monkeypatch.setattr(processes, "PROGRAM", f"{textwrap.dedent(code)}\n{program}")


@pytest.fixture
def failing_open(in_workers):
    """Give it the end of a path and an error number, and the worker processes fail to open that file."""

    def fail(name, code):
        in_workers(f"""
            import os
            def fake(path, *arguments, real=os.open, **options):
                if str(path).endswith({name!r}):
                    raise OSError({code}, os.strerror({code}))
                return real(path, *arguments, **options)
            os.open = fake
        """)

    return fail
