"""Runs commands as a user would."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwise.launch.job import loopback_environment

TIMEOUT = 180
SHARDWISE = [sys.executable, "-m", "shardwise"]


@contextlib.contextmanager
def started(command: list, variables: dict | None = None, **options) -> Iterator[subprocess.Popen]:
    """The process leads a group of its own, as a shell's job does. The group is stopped on leaving."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | loopback_environment() | (variables or {}),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        # A test suite that runs in the background has Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def execute(*command: object, cwd: Path | None = None, **variables: str) -> subprocess.CompletedProcess:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started(list(command), variables, cwd=cwd, **pipes) as process:
        output = process.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(command, process.returncode, *output)


def shardwise(*arguments: object, **options) -> subprocess.CompletedProcess:
    return execute(*SHARDWISE, *arguments, **options)


def torchrun(ranks: int) -> list:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
    return [sys.executable, "-m", "torch.distributed.run", *flags]


def assert_refused(result: subprocess.CompletedProcess, words: str, status: int = 2) -> None:
    assert result.returncode == status, result.stderr
    assert result.stderr.count(words) == 1, result.stderr
    assert "Traceback" not in result.stderr
