"""Whatever stops a command, its user gets one message and an exit status, and no traceback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import click
import psutil
import pytest
from click.testing import CliRunner

import shardwise as sw
from shardwise.cli import main
from tests.cli.commands import SHARDWISE, TIMEOUT, assert_refused, execute, started

LONG = "x" * 300


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("calibrate -o .", 2, "is a directory"),
        ("calibrate -o file/out.toml", 2, "is not a folder"),
        ("calibrate -o ~no-such-user/out.toml", 2, "is not a folder"),
        ("calibrate -n 0", 2, "--ranks"),
        (f"demo --steps {10**20}", 2, "--steps"),
        ("doctor --timeout 0", 2, "--timeout"),
        ("export nowhere out", 1, "nowhere"),
        ("plan gpt2 --mesh 2 --html=", 2, "it is a folder"),
        ("plan gpt2 --mesh 2 --json ~no-such-user/plan.json", 2, "is not a folder"),
        ("rules check mm --json file/report.json", 2, "is not a folder"),
        (f"rules check --load {LONG}.py", 1, "File name too long"),
        (f"run {LONG}.py", 1, "File name too long"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_mistake_is_one_message(line, status, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status
    assert result.stderr.count("Error: ") == 1
    assert words in result.stderr


def written_to(output, *arguments):
    with started([*SHARDWISE, *arguments], stdout=output, stderr=subprocess.PIPE, text=True) as process:
        return process.communicate(timeout=TIMEOUT)[1], process.returncode


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("word", ["--help", "doctor"])
def test_a_closed_pipe_ends_a_command_in_silence(word, closed_pipe):
    assert written_to(closed_pipe, word) == ("", 141)


@pytest.mark.slow
def test_a_closed_pipe_ends_a_job(closed_pipe):
    errors, status = written_to(closed_pipe, "bench", "-g", 2, "-e", 8, "--backend", "shm")
    assert status == 141
    assert len(errors.splitlines()) <= 1


def test_a_full_disk_is_named():
    with open("/dev/full", "w") as full:
        assert written_to(full, "doctor") == ("Error: [Errno 28] No space left on device\n", 1)


@pytest.mark.slow
def test_ctrl_c_ends_a_command_in_silence(tmp_path):
    (tmp_path / "slow.py").write_text("import time; print('loading', flush=True); time.sleep(600)")
    command = [*SHARDWISE, "plan", "slow.py:build", "--mesh", 2, "--cluster", "a100"]
    with started(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "loading\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=TIMEOUT) == ("", "")
    assert process.returncode == 130


def test_a_terminal_that_lacks_a_character_still_gets_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    (script := tmp_path / "cyrillic.py").write_text("from torch import nn\nbuild = lambda: nn.Linear(4, 4)")
    words = ["plan", f"{script}:build", "--mesh", "2", "--cluster", "a100"]
    result = CliRunner(charset="koi8-r").invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0
    assert r"2\xd74" in result.stdout


def test_the_version_and_the_doctor_need_no_installation(tmp_path):
    """The folder has all that they import but our metadata, and a torch that ends the survey early."""
    for package in (sw, click, psutil):
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    (tmp_path / "torch.py").write_text("raise ImportError('it is gone')")
    bare = [sys.executable, "-S", "-m", "shardwise"]
    assert "is not installed" in execute(*bare, "--version", PYTHONPATH=str(tmp_path)).stdout
    result = execute(*bare, "doctor", PYTHONPATH=str(tmp_path))
    assert_refused(result, "Not working: torch.", status=1)
    assert "pip install ." in result.stdout
