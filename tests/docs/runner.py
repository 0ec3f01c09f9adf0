"""Runs the sh and python blocks of one page in order, as a reader would.

These functions change the working folder and fill pool5's caches with tiny networks, so call them in a process of
their own.
"""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

from click.testing import CliRunner

import cli
from tests.docs.pages import PROJECT, Block, code_blocks, shell_commands
from tests.docs.user_files import SHELL_VARIABLES, fill_in_sheets, write_user_files

# Code that matches one of these is not run. A pool5 command's options are still checked, and Python is compiled.
NOT_RUN = {
    "installs or tests pool5": r"^(make|git|pytest|ruff|mypy)\b|\bpip (install|wheel)\b|-m venv\b",
    "is a benchmark, or rebuilds a file of the package": r"\bpython -m (benchmarks|pipeline|models)\.",
    "needs another machine or a GPU": r"s3://|\bdask |--scheduler|--workers|--device cuda|^(rsync|sbatch|srun)\b",
    "needs a full-size network": r'--preset paper|preset="paper"|--vectors|\bcqa .*--variant|\binception\b',
    "runs a clone whose code the reader has changed": r"^python cli\.py ",
    "has a placeholder, such as RUN": r"^pool5 .* ([A-Z]+(?=[ /]|$)|\[--)",
}
PAGES_OF_MEASUREMENTS = ("performance.md", "results.md")  # their commands need the data sets that they describe
PAGES_THAT_START_EMPTY = ("README.md", "tutorial.md")  # they get only examples/, as in a fresh clone
RUN_IN_BASH = r"(cat|cp|echo|head|ls|mkdir|mv|printf|tail|python -|python \S*examples/\w+\.py)\s"
SOURCE_LISTING = r"# \S+\.py\b"  # a python block that starts with a file's name is a part of that file


def environment(hub_cache: Path) -> dict[str, str]:
    """The variables to start that process with. It takes all pretrained models from `hub_cache`."""
    return SHELL_VARIABLES | {
        "HF_HUB_CACHE": str(hub_cache),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def make_template(folder: Path, template: Path) -> None:
    """Save the user's files and their store in `template`. The store's paths are those of `folder`."""
    write_user_files(folder)
    os.chdir(folder)
    run_pool5(["extract", "--images", "crawl"])
    folder.rename(template)


def failure_of_page(page: Path, folder: Path, template: Path) -> str:
    """Run the page. Returns "" or the failure as text, since not every exception can be sent to another process."""
    try:
        run_page(page, folder, template)
    except Exception:
        return traceback.format_exc()
    return ""


def run_page(page: Path, folder: Path, template: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if page.name in PAGES_THAT_START_EMPTY:
        folder.mkdir()
    else:
        shutil.copytree(template, folder)
    shutil.copytree(PROJECT / "examples", folder / "examples")
    os.chdir(folder)
    variables = {"__name__": page.stem}
    for block in code_blocks(page):
        if block.language == "python":
            run_python(page, block, variables)
        elif block.language == "sh":
            for command in shell_commands(block.code):
                run_command(page, command)


def run_python(page: Path, block: Block, variables: dict) -> None:
    if re.match(SOURCE_LISTING, block.code):
        return
    padded = "\n" * (block.line - 1) + block.code  # so that a traceback gives the page's own line numbers
    code = compile(padded, page, "exec")
    if is_runnable(page, block.code):
        exec(code, variables)


def run_command(page: Path, command: str) -> None:
    if not is_runnable(page, command):
        if command.startswith(("pool5 ", "python cli.py ")):
            check_options(command.removeprefix("python "))
    elif command.startswith("pool5 "):
        run_pool5(expand(command)[1:])
        fill_in_sheets(Path.cwd())
    elif command.startswith("cd "):
        os.chdir(expand(command)[1])
    elif re.match(RUN_IN_BASH, command):
        process = subprocess.run(["bash", "-ec", command], capture_output=True, text=True)
        assert process.returncode == 0, f"{command}\n{process.stderr}"
    else:
        raise AssertionError(f"Add this command of {page.name} to RUN_IN_BASH or NOT_RUN in {__file__}: {command}")


def is_runnable(page: Path, code: str) -> bool:
    without_comments = re.sub(r" +# .*", "", code)
    matches_a_rule = any(re.search(pattern, without_comments) for pattern in NOT_RUN.values())
    return not matches_a_rule and page.name not in PAGES_OF_MEASUREMENTS


def expand(command: str) -> list[str]:
    """The command's words, with variables and unquoted wildcards expanded."""
    words = []
    for word in shlex.split(os.path.expandvars(command), comments=True):
        is_wildcard = "*" in word and f" {word}" in command
        words += sorted(glob.glob(word)) if is_wildcard else [word]
    return words


def run_pool5(arguments: list[str]) -> None:
    result = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"pool5 {shlex.join(arguments)}\n{result.output}"


def check_options(command: str) -> None:
    """Parse a pool5 command without running it. [Optional parts] are included, and N stands for a number."""
    words = [word.strip("[]") for word in shlex.split(command, comments=True)]
    _, name, *arguments = ["2" if word == "N" else word for word in words]
    assert name in cli.main.commands, f"{command}\npool5 has no command {name}"
    context = cli.main.commands[name].make_context(name, arguments)
    assert not context.args, f"{command}\nUnexpected arguments: {context.args}"
