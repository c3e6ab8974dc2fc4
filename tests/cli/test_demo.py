import math
import os
import pty
import re
import select
import signal

import psutil
import pytest
import torch

import shardwise as sw
from shardwise.tools import demo
from shardwise.tools.demo import TinyGPT
from tests.cli.commands import SHARDWISE, TIMEOUT, assert_refused, shardwise, started


@pytest.mark.full
def test_learns_and_reports_in_plain_lines_when_piped(tmp_path):
    (tmp_path / "rich.py").write_text("raise SystemExit('a file of the user was imported')")
    flags = ["-n", 2, "--strategy", "zero2", "--backend", "gloo", "--steps", 20]
    result = shardwise("demo", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "\x1b" not in result.stdout
    assert result.stdout.count("2 ranks on cpu, backend gloo") == 1
    assert "(sharded: gradients, optimizer state)" in result.stdout

    losses = [float(loss) for loss in re.findall(r"step +\d+/20  loss (\S+)", result.stdout)]
    after, before = map(float, re.search(r"validation +loss (\S+), from (\S+)", result.stdout).groups())
    assert before == pytest.approx(math.log(len(demo.ALPHABET)), abs=0.5)
    assert after < before - 1
    assert losses[-1] < losses[0] - 1
    assert re.search(r"speed +[\d,]+ tokens/s", result.stdout)
    assert re.search(r"memory +\d+ MiB, \d+ MiB per rank \(PSS\)", result.stdout)
    assert result.stdout.partition("The model writes:")[2].strip().startswith("The")


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_nothing(tmp_path):
    ours, theirs = pty.openpty()
    variables = {"TMPDIR": str(tmp_path), "TERM": "xterm", "PYTHONUTF8": "1"}
    command = [*SHARDWISE, "demo", "-n", 2, "--backend", "shm", "--steps", 100_000]
    with started(command, variables, stdout=theirs, stderr=theirs) as process:
        screen = b""
        while b"tokens/s" not in screen or "━".encode() not in screen:
            assert select.select([ours], [], [], TIMEOUT)[0], screen
            screen += os.read(ours, 1 << 16)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        while process.poll() is None or select.select([ours], [], [], 0)[0]:
            if select.select([ours], [], [], 0.1)[0]:
                screen += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)

    assert process.returncode == 130
    assert b"Traceback" not in screen, screen.decode(errors="replace")
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l"), "the cursor is still hidden"
    assert len(family) > 2
    assert not [member for member in family if member.is_running()]
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]


def test_the_losses_do_not_depend_on_the_ranks():
    dataset, _ = demo.datasets()

    def losses(comm):
        torch.manual_seed(0)
        model = TinyGPT(width=16, layers=1, heads=2)
        optimizer = demo.make_optimizer(model)
        with sw.distribute(model, optimizer) as run:
            # Two steps to an epoch, so that the loop has to start another.
            return [step.loss for step in demo.train(run, optimizer, dataset[:70], steps=3)]

    [alone], together = sw.spawn(losses, 1, "threads"), sw.spawn(losses, 3, "threads")
    assert len(alone) == 3
    assert together == [pytest.approx(alone, rel=1e-4)] * 3


def test_no_held_out_paragraph_is_trained_on():
    trained_on, held_out = demo.paragraphs()
    assert len(held_out) > 50
    assert not set(trained_on) & set(held_out)


def test_the_model_cannot_see_ahead():
    model, tokens = TinyGPT(width=16, layers=2, heads=2), demo.encode("while True: pass")[None]
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--strategy zero33", "Did you mean 'zero3'?"),
        ("-n 2 --strategy dp=3", "needs 3 ranks"),
        ("-n 1000000", "Ask for fewer"),
        ("--steps 0", "--steps"),
    ],
)
def test_mistakes_are_refused(flags, words):
    assert_refused(shardwise("demo", *flags.split()), words)
