"""A training step from `file.py:function`."""

import contextlib
import importlib.util
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.data.rows import count_rows, fields_of
from shardwise.errors import ShardwiseError, ShardwiseWarning, UsageError
from shardwise.tools.plan.batches import DEFAULT_LENGTH, DEFAULT_SIDE, floats, integers, warn_unused
from shardwise.tools.plan.source import Sizes, TrainingStep

_REMEDY = "Return (model, loss_fn, batch)"


def step_of(path: Path, name: str, sizes: Sizes) -> TrainingStep:
    with _blaming(path):
        function = getattr(_imported(path), name, None)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}. Name one that returns the model.")
    arguments = _arguments(function, sizes)
    with _blaming(path):
        made = _on_meta(function, arguments)
    match made:
        case nn.Module() if hasattr(made, "config") and hasattr(made, "save_pretrained"):
            from shardwise.tools.plan import configs

            return configs.step_of(made.train(), sizes)
        case nn.Module():
            return _guessed(made, sizes)
        case (nn.Module() as model, loss_fn, batch) if callable(loss_fn):
            _check_sizes(name, batch, sizes, arguments)
            return TrainingStep(model, loss_fn, batch)
    raise UsageError(f"{name} returned an object of type {type(made).__name__}. {_REMEDY}, or a model alone.")


def _imported(path: Path) -> object:
    """As a module, so that a script's `if __name__ == "__main__"` does not train."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_to_plan"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ShardwiseError:
        raise
    except (Exception, SystemExit) as error:
        own = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).name == path.name]
        where = f"{path}, line {own[-1].lineno}," if own else str(path)
        raise UsageError(f"{where} raised {type(error).__name__}: {error}") from error


def _arguments(function: Callable[..., Any], sizes: Sizes) -> dict[str, int]:
    """A flag overrides the function's own default, and that overrides ours."""
    known = {
        "batch": (sizes.batch, sizes.rows),
        "seq": (sizes.seq, DEFAULT_LENGTH),
        "image_size": (sizes.image_size, DEFAULT_SIDE),
    }
    arguments = {}
    for name, each in inspect.signature(function).parameters.items():
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        given, default = known.get(name, (None, None))
        if value := given or (default if is_required else None):
            arguments[name] = value
        elif is_required:
            raise UsageError(
                f"The function needs {name!r}, but is given only {', '.join(known)}. Give it a default."
            )
    return arguments


def _on_meta(function: Callable[..., Any], arguments: dict[str, int]) -> Any:
    try:
        with torch.device("meta"):
            return function(**arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        if "meta" not in str(error).lower():
            raise
        reason = str(error).partition("\n")[0]
    message = f"The model cannot be built on meta, so it is built with real weights: {reason}"
    warnings.warn(message, ShardwiseWarning, stacklevel=1)
    return function(**arguments)


def _check_sizes(name: str, batch: Any, sizes: Sizes, arguments: dict[str, int]) -> None:
    inner = {size for field in fields_of(batch) if isinstance(field, Tensor) for size in field.shape[1:]}
    for key, found in (("batch", {count_rows(batch)}), ("seq", inner), ("image_size", inner)):
        if (given := getattr(sizes, key)) and key not in arguments and given not in found:
            raise UsageError(
                f"{name} makes a batch of its own, which --{key.replace('_', '-')} {given} cannot change. "
                f"Drop the flag, or let the function take an argument named {key}."
            )


def _guessed(model: nn.Module, sizes: Sizes) -> TrainingStep:
    """The first layer says what a model reads."""
    first = next((each for each in model.modules() if list(each.parameters(recurse=False))), None)
    match first:
        case nn.Embedding():
            warn_unused(image_size=sizes.image_size)
            batch = integers(sizes.rows, sizes.seq or DEFAULT_LENGTH)
        case nn.Linear():
            warn_unused(image_size=sizes.image_size)
            batch = floats(sizes.rows, *[sizes.seq] if sizes.seq else [], first.in_features)
        case nn.Conv2d():
            warn_unused(seq=sizes.seq)
            batch = floats(sizes.rows, first.in_channels, *[sizes.image_size or DEFAULT_SIDE] * 2)
        case _:
            raise UsageError(f"Cannot tell what a {type(model).__name__} reads. {_REMEDY}.")
    message = (
        f"The batch is taken to be one tensor of shape {list(batch.shape)}, and the loss the output's mean "
        f"square. {_REMEDY} to plan your own step."
    )
    warnings.warn(message, ShardwiseWarning, stacklevel=1)
    return TrainingStep(model, _mean_square, batch)


def _mean_square(model: nn.Module, batch: Tensor) -> Tensor:
    output = next(field for field in fields_of(model(batch)) if isinstance(field, Tensor))
    return output.float().square().mean()
