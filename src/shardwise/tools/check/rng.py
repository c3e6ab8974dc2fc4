"""Seeds a script and turns off its dropout, so that its runs can be compared."""

import functools
from typing import Any

import torch
from torch import nn

from shardwise._utils.rng import PYTHON_AND_NUMPY, seed_all
from shardwise.tools.check.notes import Notes

_SEED = 1_618_033_988

# Each function that drops, with the place and the name of its probability.
_DROPPING = [
    *((nn.functional, name, 1, "p") for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")),
    *(
        (home, name, 1, "p")
        for home in (torch, nn.functional)
        for name in ("alpha_dropout", "feature_alpha_dropout")
    ),
    (torch, "dropout", 1, "p"),
    (nn.functional, "scaled_dot_product_attention", 4, "dropout_p"),
]


def seed_everything() -> None:
    """Before the script starts, so that its own seeds win."""
    seed_all(PYTHON_AND_NUMPY, _SEED)
    torch.manual_seed(_SEED)


def script_has_seeded() -> bool:
    return torch.initial_seed() != _SEED


def turn_off_dropout(notes: Notes) -> None:
    """Replaces torch's functions. A `TorchFunctionMode` would miss a checkpoint's recomputation."""

    def replace(home: object, name: str, place: int, keyword: str) -> None:
        original = getattr(home, name)

        @functools.wraps(original)
        def keep_all(*args: Any, **kwargs: Any) -> Any:
            notes.has_dropout |= bool(
                args[place] if len(args) > place else kwargs.get(keyword, keyword == "p")
            )
            if len(args) > place:
                return original(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return original(*args, **kwargs | {keyword: 0.0})

        setattr(home, name, keep_all)

    for each in _DROPPING:
        replace(*each)


def turn_off_recurrent_dropout(model: nn.Module, notes: Notes) -> None:
    """These drop inside their kernel."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and module.dropout:
            module.dropout, notes.has_dropout = 0.0, True
