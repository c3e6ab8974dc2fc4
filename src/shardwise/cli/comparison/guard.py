"""Stops a script before it destroys saved weights in a way that `outputs` cannot redirect."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.cli.comparison.notes import Undecided

_SUFFIXES = {".bin", ".ckpt", ".distcp", ".npz", ".onnx", ".pkl", ".pt", ".pth", ".safetensors", ".tar"}
_VERBS = {
    "open": "overwrite",
    "os.rename": "move or replace",
    "os.remove": "delete",
    "shutil.rmtree": "delete",
}


def protect_weights(began: int) -> None:
    """Covers the files that were there when the check `began`, in nanoseconds. Later ones are its own."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _VERBS:
            return
        for path in _at_risk(event, arguments):
            if path.suffix in _SUFFIXES and path.is_file() and path.stat().st_mtime_ns <= began:
                raise Undecided(
                    f"The script was about to {_VERBS[event]} {path.absolute()}, and the check stopped it. "
                    "Have the script write to a fresh folder for the check."
                )

    sys.addaudithook(audit)


def _at_risk(event: str, arguments: tuple[Any, ...]) -> Iterator[Path]:
    if event == "open" and not arguments[2] & os.O_TRUNC:
        return
    if event == "os.remove" and arguments[1] != -1:
        return  # Relative to an open folder, as within `rmtree`.
    for name in arguments[: 2 if event == "os.rename" else 1]:
        if isinstance(name, str | bytes | os.PathLike):
            yield (path := Path(os.fsdecode(name)))
            if path.is_dir():
                yield from path.rglob("*")
