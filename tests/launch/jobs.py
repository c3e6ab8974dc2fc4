"""Runs `shardwise run` as a user would, and checks that each job leaves nothing behind."""

import importlib.util
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.netns import Host

TIMEOUT = 90
AWKWARD = [
    *("two words", "it's", '"quoted"', '{"lr": [1e-3, null]}', "$HOME", "$$", "${local_rank}", "", "a\nb"),
    *("--", "--help", "-n", "7", ":", "--mca", "a", "b", "100%25", "*", "\\", "naïve", "\udcff"),
]

needs_mpi = pytest.mark.skipif(importlib.util.find_spec("mpi4py") is None, reason="needs mpi4py")

# Scripts that need no torch start in a blink. They get these few helpers instead.
_PRELUDE = """\
import json, os, signal, subprocess, sys, time
rank = int(os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))
def mark(name): open(name, "w").close()
def wait_for(*names):
    while not all(map(os.path.exists, names)): time.sleep(0.01)
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


class Launcher:
    """A running `shardwise run`."""

    def __init__(self, process: subprocess.Popen[str], scratch: Path) -> None:
        self.process = process
        self._scratch = scratch
        self._seen: set[psutil.Process] = set()

    def read(self, count: int) -> list[str]:
        """The next lines of output, which must not be waiting in a buffer."""
        lines = [self.process.stdout.readline() for _ in range(count)]
        assert all(lines), self.process.stderr.read()
        self.family()
        return [line.rstrip("\n") for line in lines]

    def family(self) -> list[psutil.Process]:
        front = psutil.Process(self.process.pid)
        family = [front, *front.children(recursive=True)]
        self._seen.update(family)
        return family

    def listeners(self) -> list[tuple[psutil.Process, bool]]:
        """The owner of each listening socket, and whether it is on loopback."""
        return [
            (process, ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback)
            for process in self.family()
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        ]

    def finish(self, timeout: float = TIMEOUT) -> Outcome:
        # The pipes close only when every process that inherited them has gone.
        out, err = self.process.communicate(timeout=timeout)
        deadline = time.monotonic() + 5
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not self._alive()
        assert not [path for path in self._scratch.iterdir() if not path.name.startswith("torchinductor")]
        # Torch's own remark, from any rank on a machine without DNS.
        err = re.sub(r".*The hostname of the client socket cannot be retrieved.*\n", "", err)
        return Outcome(self.process.returncode, out, err)

    def close(self) -> None:
        if self.process.poll() is None:
            self.family()
        for process in self._alive():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        shutil.rmtree(self._scratch)

    def _alive(self) -> list[psutil.Process]:
        alive = []
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


class Shell:
    """A folder to write scripts in and to launch them from."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._launchers: list[Launcher] = []

    def script(self, source: str, name: str = "train.py") -> str:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_PRELUDE + textwrap.dedent(source))
        return name

    def start(self, *arguments: str, prefix: Sequence[str] = (), **variables: str) -> Launcher:
        scratch = Path(tempfile.mkdtemp())  # Short, unlike pytest's folders, since sockets go in it.
        ours = ("OMP_", "THP_", "SHARDWISE_", "GLOO_", "PYTHONUNBUFFERED")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "shardwise", "run", *arguments],
            cwd=self.folder,
            env=environment | {"TMPDIR": str(scratch)} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A test suite that runs in the background has Ctrl-C ignored, and under nohup SIGHUP too.
            preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)],
        )
        self._launchers.append(Launcher(process, scratch))
        return self._launchers[-1]

    def run(self, *arguments: str, **variables: str) -> Outcome:
        return self.start(*arguments, **variables).finish()

    def login_to(self, there: Host) -> Path:
        """In place of ssh: a login with an empty environment, its own name and its own temporary files."""
        login = self.folder / "login"
        login.write_text(
            '#!/bin/sh\nshift\nexec env -i PATH="$PATH" HOME="$HOME" '
            f"{' '.join(there.prefix)} unshare --uts --mount "
            'sh -c "hostname there; mount -t tmpfs none $TMPDIR; export TMPDIR=$TMPDIR; $*"\n'
        )
        login.chmod(0o755)
        return login

    def touch(self, name: str) -> None:
        (self.folder / name).touch()

    def close(self) -> None:
        for launcher in self._launchers:
            launcher.close()
