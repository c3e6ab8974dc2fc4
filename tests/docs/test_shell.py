"""Runs each page's commands as they are written, in order, in one empty folder."""

import math
import os
import re
import sys
from pathlib import Path

import pytest

from tests.cli.commands import execute
from tests.docs.pages import RUNNABLE, name_of
from tests.docs.props import set_out

DECIMAL = re.compile(r"\d+\.\d+")
VARIABLES = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", sorted({block.page for block in RUNNABLE if block.is_shell}), ids=name_of)
def test_commands(page, tmp_path):
    blocks = [block for block in RUNNABLE if block.page == page]
    set_out(tmp_path, "".join(block.text for block in blocks if block.is_shell))
    for block in blocks:
        if "file" in block.marks:
            (tmp_path / block.marks["file"]).write_text(block.source, encoding="utf-8")
        for command, shown in block.commands() if block.is_shell else ():
            result = execute("bash", "-c", command, cwd=tmp_path, **VARIABLES)
            report = f"{block}: {command}\n{result.stdout}{result.stderr}"
            assert result.returncode == 0, report
            assert not shown or shows(shown, result.stdout.splitlines()), report


def shows(shown, printed):
    """Whether these are the same lines. `...` stands for any number of them."""
    if not shown:
        return not printed
    if shown[0] == "...":
        return any(shows(shown[1:], printed[at:]) for at in range(len(printed) + 1))
    return bool(printed) and are_alike(shown[0], printed[0].rstrip()) and shows(shown[1:], printed[1:])


def are_alike(one, other):
    """Another machine may round a decimal's last digit differently."""
    pairs = zip(DECIMAL.findall(one), DECIMAL.findall(other), strict=True)
    has_same_words = DECIMAL.split(one) == DECIMAL.split(other)
    return has_same_words and all(math.isclose(float(a), float(b), rel_tol=1e-3) for a, b in pairs)


def test_output_is_compared_up_to_rounding():
    assert shows(["...", "loss 0.6354"], ["starting", "loss 0.6355"])
    for printed in (["loss 0.6454"], ["gain 0.6354"], ["loss 0.6354"] * 2, []):
        assert not shows(["loss 0.6354"], printed)
