"""What a job runs, and the command and environment that start each rank of it."""

import builtins
import difflib
import importlib.machinery
import importlib.util
import os
import socket
import sys
from dataclasses import dataclass
from importlib.abc import InspectLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Self, cast
from urllib.parse import quote, unquote_to_bytes

from shardwise._utils.host import KEEP_FREED_BLOCKS, usable_cores
from shardwise.errors import UsageError

WORKER = "shardwise.launch.worker"
GRACE = 30  # Seconds that ranks have to end by themselves after a signal, by default, as under torchrun.


@dataclass(frozen=True)
class JobSpec:
    script: "Script"
    ranks: int
    """Those that this launcher starts. Launchers on other hosts may add theirs."""
    folder: Path
    """Where the ranks leave files for the launcher: their failures, and the saves that are under way."""
    strategy: str | None = None
    backend: str | None = None
    max_restarts: int = 0
    grace: float = GRACE
    caller: int = 0
    """The id of the process that called `spawn`, if one did."""

    def command(self) -> list[str]:
        """Runs one rank, or with the threads backend all of them."""
        settings = _encode(self.ranks, self.folder, self.backend or "", self.grace, self.caller)
        # -P: a file in the user's directory must not shadow a module that the worker imports.
        return [sys.executable, "-P", "-m", WORKER, *settings, *self.script.encode()]

    @classmethod
    def from_arguments(cls, words: list[str]) -> Self:
        """As much of the job as a rank needs, from the arguments that `command` gave it."""
        ranks, folder, backend, grace, caller = _decode(words[:5])
        script = Script.decode(words[5:])
        return cls(script, int(ranks), Path(folder), backend=backend, grace=float(grace), caller=int(caller))

    def environment(self) -> dict[str, str]:
        """The variables to add for each rank, besides its place in the job and the network's."""
        variables = rank_environment(self.ranks)
        if self.backend == "mpi":
            variables.pop("OMP_NUM_THREADS", None)  # Each rank works it out for its own host.
        flags = {"SHARDWISE_STRATEGY": self.strategy, "SHARDWISE_BACKEND": self.backend}
        return variables | {name: value for name, value in flags.items() if value is not None}


def check_strategy(strategy: str | None, ranks: int) -> None:
    if strategy is not None:
        from shardwise.plan.presets import parse_strategy  # Only now: every rank imports this module.

        parse_strategy(strategy, ranks)


def _encode(*values: object) -> list[str]:
    """Words that reach a rank intact.

    Elastic expands `$`; mpirun splits at `:` and takes `--mca` for itself wherever it stands.
    """
    return ["+" + quote(os.fsencode(str(value)), safe="/=,") for value in values]


def _decode(words: list[str]) -> list[str]:
    return [os.fsdecode(unquote_to_bytes(word[1:])) for word in words]


# --- A rank's environment: its share of the cores, and the allocator's settings ---

_ALLOCATOR = {
    # Torch then backs large tensors with huge pages. Without them, page faults on
    # freshly allocated buffers take a large part of every step.
    "THP_MEM_ALLOC_ENABLE": "1",
    **KEEP_FREED_BLOCKS,
}


def rank_environment(local_ranks: int) -> dict[str, str]:
    """The variables to add for each of `local_ranks` ranks on this host. The user's own win."""
    return unless_set({"OMP_NUM_THREADS": str(max(1, usable_cores() // local_ranks)), **_ALLOCATOR})


def loopback_environment() -> dict[str, str]:
    """The variables that keep Gloo's and NCCL's sockets off the network. The user's own win."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return unless_set({"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name})
    return {}


def unless_set(settings: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if name not in os.environ}


# --- The user's program: finding it, and running it as `python` would ---


@dataclass(frozen=True)
class Script:
    """A file, or a module as with `python -m`, and its arguments."""

    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def check(self) -> None:
        """Raises if there is nothing to run. Runs none of the user's code."""
        if self.is_module:
            self._check_module()
        else:
            self._check_file()

    def encode(self) -> list[str]:
        return _encode("module" if self.is_module else "file", self.name, *self.arguments)

    @classmethod
    def decode(cls, words: list[str]) -> Self:
        kind, name, *arguments = _decode(words)
        return cls(name, tuple(arguments), kind == "module")

    def enter(self) -> None:
        """Gives this process the script's `sys.argv` and `sys.path`."""
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        if not os.environ.get("PYTHONSAFEPATH"):
            sys.path.insert(0, str(Path.cwd() if self.is_module else Path(self.name).resolve().parent))

    def load(self) -> tuple[ModuleType, CodeType]:
        """A fresh `__main__` module, and the code to execute in it.

        `runpy` would put the old `__main__` back when the script ends, after which exit handlers
        and threads could no longer pickle the script's classes.
        """
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __cached__=None)
        if self.is_module:
            spec = self._module_spec()
            code = cast(InspectLoader, spec.loader).get_code(spec.name)
            if code is None or spec.origin is None:
                raise UsageError(f"Module {self.name!r} is compiled. Name a module written in Python.")
            main.__file__ = sys.argv[0] = spec.origin
            vars(main).update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
        else:
            self._check_file()  # Again: under mpirun this may be another host.
            main.__file__ = path = str(Path(self.name).absolute())
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        return main, code

    def _check_file(self) -> None:
        path = Path(self.name)
        if path.is_dir():
            raise UsageError(f"{self.name} is a folder. Name the script in it, or a package with -m.")
        if path.exists():
            return
        if path.name in ("python", "python3"):
            raise UsageError(
                f"Leave out {self.name!r}: name the script itself, as in 'shardwise run train.py'."
            )
        nearby = [str(each) for each in path.parent.glob("*.py")]
        close = difflib.get_close_matches(str(path), nearby, n=1, cutoff=0.8)
        remedy = f"Did you mean {close[0]}?" if close else "Check the path, or use -m to run a module."
        raise UsageError(f"There is no script {path.absolute()}. {remedy}")

    def _check_module(self) -> None:
        # Looking inside a package would run its __init__.py, so the ranks do that.
        top = self.name.partition(".")[0]
        if not top or not (
            importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
        ):
            raise self._no_module(self.name)

    def _module_spec(self) -> importlib.machinery.ModuleSpec:
        name = self.name
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # The package is there, and one of its own imports failed.
            spec = None
        if spec is not None and spec.submodule_search_locations is not None:
            name += ".__main__"
            spec = importlib.util.find_spec(name)
        if spec is None:
            raise self._no_module(name)
        return spec

    @staticmethod
    def _no_module(name: str) -> UsageError:
        return UsageError(
            f"There is no module {name!r}. Install it or start from the folder that holds it; "
            "to run a file, leave out -m."
        )
