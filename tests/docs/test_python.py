"""Runs the manual's Python, a block at a time, on real ranks."""

import contextlib
import sys
import warnings

import pytest
import torch

import shardwise as sw
from tests.cli.commands import execute
from tests.crew import on
from tests.docs.pages import RUNNABLE, each
from tests.docs.prelude import Prelude
from tests.docs.props import set_out

pytestmark = pytest.mark.slow

BLOCKS = [block for block in RUNNABLE if block.language == "python" and "file" not in block.marks]


def run_on_rank(comm, block, source, folder):
    names = {} if "import torch" in source else Prelude(comm)
    with contextlib.chdir(folder), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("error", sw.ShardwiseWarning)
        exec(block.compiled(source), names)
        for value in names.values():
            if isinstance(value, sw.Run):
                value.close()


def run_on(crew, block, folder):
    set_out(folder, block.text)
    for source in block.text.splitlines() if "each-line" in block.marks else [block.text]:
        crew.run(run_on_rank, block, source, folder)


@on(["shm"], [2])
@each(block for block in BLOCKS if not block.marks.keys() & {"alone", "four-ranks"})
def test_on_two_ranks(crew, block, tmp_path):
    run_on(crew, block, tmp_path)


@on(["shm"], [4])
@each(block for block in BLOCKS if "four-ranks" in block.marks)
def test_on_four_ranks(crew, block, tmp_path):
    run_on(crew, block, tmp_path)


@each(block for block in BLOCKS if "alone" in block.marks)
def test_alone(block, tmp_path):
    (tmp_path / "block.py").write_text(block.text, encoding="utf-8")
    result = execute(sys.executable, "block.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
