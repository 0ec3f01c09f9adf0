"""The command line as a whole."""

import subprocess
import sys
from itertools import chain

import pytest
from click.testing import CliRunner

import cli


@pytest.mark.parametrize("width", [50, 80])
def test_help_lists_every_command_once_with_its_whole_summary(width):
    assert sorted(chain(*cli.COMMAND_GROUPS.values())) == sorted(cli.main.commands)
    text = " ".join(CliRunner().invoke(cli.main, ["--help"], terminal_width=width).output.split())
    for name, command in cli.main.commands.items():
        first_sentence = " ".join(command.help.split()).partition(". ")[0]
        assert f"{name} {first_sentence}" in text


def test_using_the_models_from_python_changes_no_environment_variable():
    script = "import os, models; models.load; assert 'GOMP_SPINCOUNT' not in os.environ"
    assert subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": ":".join(sys.path)}).returncode == 0
