"""Changes what a script's calls do, so that its runs can be compared and leave the user's files alone.

Each run puts checkpoints, exports and curves into a folder of its own, and reads back from there what it
saved itself. So every run finds the same files. Every run has the same seed, and dropout can be turned off.
"""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from shardwise._utils.rng import PYTHON_AND_NUMPY, seed_all
from shardwise.plan import Plan
from shardwise.run.run import Run
from shardwise.tools.check.verdict import RunLog


def _change_argument(
    owner: object, name: str, place: int, keyword: str, change: Callable[[Any], Any], default: Any = None
) -> None:
    """Patches a function, so that one of its arguments goes through `change`.

    Where a call leaves the argument out, `default` stands for it, unless that is None.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            args = (*args[:place], change(args[place]), *args[place + 1 :])
        elif keyword in kwargs or default is not None:
            kwargs[keyword] = change(kwargs.get(keyword, default))
        return original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)


# --- Saving and loading ---


# Each function, and the place of the path among its arguments.
_WRITERS = [
    (Run, "save", 1),
    (Run, "export", 1),
    (Run, "log", 3),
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
    *((owner, "load", 0) for owner in (Plan, torch, torch.serialization, torch.export, torch.jit)),
    *((owner, "load_file", 0) for owner in (safetensors.numpy, safetensors.torch)),
]


def redirect_files(folder: Path) -> None:
    for owner, name, place in _WRITERS:
        _redirect(owner, name, place, folder, writes=True)
    for owner, name, place in _READERS:
        _redirect(owner, name, place, folder, writes=False)


def redirect_pretrained(model: nn.Module, folder: Path) -> None:
    """Hugging Face's `save_pretrained` also deletes the shards that it finds."""
    for kind in {type(module) for module in model.modules() if hasattr(type(module), "save_pretrained")}:
        _redirect(kind, "save_pretrained", 1, folder, writes=True)


def _redirect(owner: object, name: str, place: int, folder: Path, *, writes: bool) -> None:
    def move(path: object) -> object:
        if isinstance(path, list | tuple):
            return list(map(move, path))
        if not isinstance(path, str | os.PathLike) or (real := Path(path).resolve()).is_relative_to(folder):
            return path
        moved = folder / hashlib.sha256(os.fsencode(real)).hexdigest()[:16] / real.name
        if writes:
            moved.parent.mkdir(parents=True, exist_ok=True)
        return str(moved) if moved.parent.exists() else path

    keyword = list(inspect.signature(getattr(owner, name)).parameters)[place]
    _change_argument(owner, name, place, keyword, move)


# --- Random numbers ---


_SEED = 1_618_033_988

_DROPOUTS = {
    nn.functional: (
        "dropout",
        "dropout1d",
        "dropout2d",
        "dropout3d",
        "alpha_dropout",
        "feature_alpha_dropout",
    ),
    torch: ("dropout", "alpha_dropout", "feature_alpha_dropout"),
}


def seed_everything() -> None:
    """Before the script starts, so that its own seeds win."""
    seed_all(PYTHON_AND_NUMPY, _SEED)
    torch.manual_seed(_SEED)


def script_has_seeded() -> bool:
    return torch.initial_seed() != _SEED


def patch_dropout(log: RunLog) -> None:
    """Turns it off once the log says that the draws differ.

    It replaces torch's functions. A `TorchFunctionMode` would miss a checkpoint's recomputation.
    """

    def to_zero(probability: float) -> float:
        if log.draws_differ_from is None:
            return probability
        log.has_dropout |= bool(probability)
        return 0.0

    for owner, names in _DROPOUTS.items():
        for name in names:
            _change_argument(owner, name, 1, "p", to_zero, default=0.5)
    _change_argument(nn.functional, "scaled_dot_product_attention", 4, "dropout_p", to_zero)


def turn_off_recurrent_dropout(modules: Iterable[nn.Module], log: RunLog) -> None:
    """These drop inside their kernel."""
    for module in modules:
        if isinstance(module, nn.RNNBase) and module.dropout:
            module.dropout, log.has_dropout = 0.0, True
