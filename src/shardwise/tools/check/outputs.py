"""Keeps a script's checkpoints and exports out of the user's folders.

Each run saves into a folder of its own, and reads back from there what it saved itself. So the user's
files stay as they are, and every run finds the same ones.
"""

import functools
import hashlib
import inspect
import os
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from shardwise.plan import Plan
from shardwise.run.run import Run

# Each function, and the place of the path among its arguments.
_WRITERS = [
    (Run, "save", 1),
    (Run, "export", 1),
    (Plan, "save", 1),
    # These write from C++ or Rust, where `guard` cannot see it.
    (torch, "save", 1),
    (torch.serialization, "save", 1),
    (torch.export, "save", 1),
    (torch.jit, "save", 1),
    (torch.jit.ScriptModule, "save", 1),
    (torch.jit.RecursiveScriptModule, "save", 1),
    (safetensors.numpy, "save_file", 1),
    (safetensors.torch, "save_file", 1),
]
_READERS = [
    (Run, "load", 1),
    *((home, "load", 0) for home in (Plan, torch, torch.serialization, torch.export, torch.jit)),
    *((home, "load_file", 0) for home in (safetensors.numpy, safetensors.torch)),
]


def redirect(folder: Path) -> None:
    for home, name, place in _WRITERS:
        _replace(home, name, place, folder, writes=True)
    for home, name, place in _READERS:
        _replace(home, name, place, folder, writes=False)


def redirect_pretrained(model: nn.Module, folder: Path) -> None:
    """Hugging Face's `save_pretrained` also deletes the shards that it finds."""
    for kind in {type(module) for module in model.modules() if hasattr(type(module), "save_pretrained")}:
        _replace(kind, "save_pretrained", 1, folder, writes=True)


def _replace(home: object, name: str, place: int, folder: Path, *, writes: bool) -> None:
    original = getattr(home, name)
    keyword = list(inspect.signature(original).parameters)[place]

    def move(path: object) -> object:
        if not isinstance(path, str | os.PathLike) or (real := Path(path).resolve()).is_relative_to(folder):
            return path
        moved = folder / hashlib.sha256(os.fsencode(real)).hexdigest()[:16] / real.name
        if writes:
            moved.parent.mkdir(parents=True, exist_ok=True)
        return str(moved) if moved.parent.exists() else path

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            args = (*args[:place], move(args[place]), *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = move(kwargs[keyword])
        return original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(home, name), staticmethod)
    setattr(home, name, staticmethod(redirected) if is_static else redirected)
