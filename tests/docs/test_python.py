"""Runs the manual's Python, a block at a time, on real ranks."""

import contextlib
import sys
import warnings

import pytest
import torch

import shardwise as sw
from tests.cli.commands import execute
from tests.docs.pages import RUNNABLE
from tests.docs.prelude import Prelude
from tests.docs.props import set_out

BLOCKS = [block for block in RUNNABLE if block.language == "python" and "file" not in block.marks]


def run_on_rank(comm, block, source, folder):
    names = {} if "import torch" in source else Prelude(comm)
    with contextlib.chdir(folder), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("error", sw.ShardwiseWarning)
        exec(block.compiled(source), names)
        for value in names.values():
            if isinstance(value, sw.Run):
                value.close()


@pytest.mark.parametrize(
    ("crew", "block"),
    [
        pytest.param(("shm", int(block.marks.get("ranks", 2))), block, id=str(block))
        for block in BLOCKS
        if "alone" not in block.marks
    ],
    indirect=["crew"],
)
def test_on_ranks(crew, block, tmp_path):
    set_out(tmp_path, block.text)
    for source in block.text.splitlines() if "each-line" in block.marks else [block.text]:
        crew.run(run_on_rank, block, source, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("block", [block for block in BLOCKS if "alone" in block.marks], ids=str)
def test_alone(block, tmp_path):
    (tmp_path / "block.py").write_text(block.text, encoding="utf-8")
    result = execute(sys.executable, "block.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
