"""Reads the manual's Markdown: its pages, and their code blocks, shell commands, links and anchors."""

import re
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]

FENCED_BLOCK = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
SHELL_COMMAND = re.compile(
    r"""
      ^for\ (?s:.*?)^done\b.*                # a loop
    | ^.*<<\ ?'?(\w+)'?\n(?s:.*?)^\1$        # a command with a here-document
    | ^(?!\s*\#)(?:.*\\\n)*.*\S              # any line but a comment, with its continuation lines
    """,
    re.MULTILINE | re.VERBOSE,
)


class Block(NamedTuple):
    """A fenced code block, and the line of its page on which the code starts."""

    language: str
    code: str
    line: int


def code_blocks(page: Path) -> list[Block]:
    text = page.read_text(encoding="utf-8")
    blocks = []
    for match in FENCED_BLOCK.finditer(text):
        code = re.sub(rf"(?m)^{match['indent']}", "", match["code"])
        line = text.count("\n", 0, match.start("code")) + 1
        blocks.append(Block(match["language"], code, line))
    return blocks


def shell_commands(code: str) -> list[str]:
    return [match[0].replace("\\\n", " ") for match in SHELL_COMMAND.finditer(code)]


def prose(page: Path) -> str:
    """The page without its code blocks."""
    return FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


def relative_links(page: Path) -> list[str]:
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)]+)\)", without_code) if "://" not in target]


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings. A repeated heading gets -1, -2 and so on."""
    found = set()
    for heading in re.findall(r"(?m)^#+ (.+)", prose(page)):
        anchor = first = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found
