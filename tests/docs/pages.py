"""The manual's pages and their code blocks. CONTRIBUTING.md says what the marks on a fence mean."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    marks: dict[str, str]
    text: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"

    @property
    def is_python(self):
        return self.language in ("python", "diff")

    @property
    def is_shell(self):
        return self.language in ("sh", "console")

    @property
    def source(self):
        """Of a diff, the script after the change."""
        if self.language != "diff":
            return self.text
        return "".join(f"{line[1:]}\n" for line in self.text.splitlines() if not line.startswith("-"))

    def compiled(self, source=None):
        """A traceback then shows the page's own line."""
        return compile("\n" * self.line + (source or self.source), self.page, "exec")

    def commands(self):
        """Each command, with the lines of output that the page shows for it."""
        commands = []
        for line in self.text.replace("\\\n", " ").splitlines():
            if self.language == "console" and not line.startswith("$ "):
                commands[-1][1].append(line)
            elif shlex.split(line, comments=True):
                commands.append((line.removeprefix("$ "), []))
        return commands


def blocks_of(page):
    for token in tokens_of(page):
        if token.type in ("fence", "code_block"):
            language, *marks = shlex.split(token.info) or [""]
            marks = dict(mark.partition("=")[::2] for mark in marks)
            yield Block(page, token.map[0] + 1, language, marks, token.content)


def each(blocks):
    return pytest.mark.parametrize("block", list(blocks), ids=str)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
RUNNABLE = [block for block in BLOCKS if "skip" not in block.marks]
