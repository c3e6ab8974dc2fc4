"""Builds the training step to plan: a model on `meta`, its loss function, and a batch of shapes."""

import contextlib
import importlib.util
import inspect
import re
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
from shardwise.tools.plan import Sizes, TrainingStep

_DEFAULT_LENGTH, _DEFAULT_SIDE = 1024, 224

# --- From `file.py:function` ---

_REMEDY = "Return (model, loss_fn, batch)"


def step_of_function(path: Path, name: str, sizes: Sizes) -> TrainingStep:
    with _blaming(path):
        function = getattr(_imported(path), name, None)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}. Name one that returns the model.")
    arguments = _arguments(function, sizes)
    with _blaming(path):
        made = _on_meta(function, arguments)
    match made:
        case nn.Module() if hasattr(made, "config") and hasattr(made, "save_pretrained"):
            return _step_of_transformer(made.train(), sizes)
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
        "seq": (sizes.seq, _DEFAULT_LENGTH),
        "image_size": (sizes.image_size, _DEFAULT_SIDE),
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
    _warn(f"The model cannot be built on meta, so it is built with real weights: {reason}")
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
            _warn_unused(image_size=sizes.image_size)
            batch = _integers(sizes.rows, sizes.seq or _DEFAULT_LENGTH)
        case nn.Linear():
            _warn_unused(image_size=sizes.image_size)
            batch = _floats(sizes.rows, *[sizes.seq] if sizes.seq else [], first.in_features)
        case nn.Conv2d():
            _warn_unused(seq=sizes.seq)
            batch = _floats(sizes.rows, first.in_channels, *[sizes.image_size or _DEFAULT_SIDE] * 2)
        case _:
            raise UsageError(f"Cannot tell what a {type(model).__name__} reads. {_REMEDY}.")
    _warn(
        f"The batch is taken to be one tensor of shape {list(batch.shape)}, and the loss the output's mean "
        f"square. {_REMEDY} to plan your own step."
    )
    return TrainingStep(model, _mean_square, batch)


def _mean_square(model: nn.Module, batch: Tensor) -> Tensor:
    output = next(field for field in fields_of(model(batch)) if isinstance(field, Tensor))
    return output.float().square().mean()


# --- From a Hugging Face config. Only transformers' own code runs, and the library is optional. ---

_MOST_LAYERS = 2048
_OWN_CODE = "build it in a function that returns (model, loss_fn, batch), and give file.py:function."


def step_of_config(name: str, table: dict[str, Any], sizes: Sizes) -> TrainingStep:
    """The model is on `meta`, in fp32, whatever the type in which its weights were published."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    kind = _class_name(name, table)
    if "quantization_config" in table:
        _warn(f"{name} is quantized, but is planned as if it were not.")
    try:
        config = transformers.CONFIG_MAPPING[table["model_type"]].from_dict(table)
        if (layers := getattr(config.get_text_config(), "num_hidden_layers", 0)) > _MOST_LAYERS:
            raise ValueError(f"it has {layers:,} layers, and the limit is {_MOST_LAYERS:,}")
        if hasattr(config, "use_cache"):  # Without it a decoder builds a mask, and loses flash attention.
            config.use_cache = True
        with torch.device("meta"):
            model: nn.Module = getattr(transformers, kind)(config)
    except Exception as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise UsageError(f"The config of {name} does not make a {kind}: {reason}.") from error
    return _step_of_transformer(model.float().train(), sizes)


def _step_of_transformer(model: Any, sizes: Sizes) -> TrainingStep:
    config, kinds = model.config, {each.__name__ for each in type(model).__mro__}
    tasks = _tasks()
    if not kinds & _classes(*tasks):
        raise _unknown_task(type(model).__name__)
    if kinds & _classes(tasks[-1]):  # It classifies images.
        _warn_unused(seq=sizes.seq)
        side = sizes.image_size or getattr(config, "image_size", _DEFAULT_SIDE)
        shape = (
            sizes.rows,
            getattr(config, "num_channels", 3),
            *([side] * 2 if isinstance(side, int) else side),
        )
        batch = {"pixel_values": _floats(*shape), "labels": _integers(sizes.rows)}
        return TrainingStep(model, _loss, batch)
    _warn_unused(image_size=sizes.image_size)
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    length = sizes.seq or min(_DEFAULT_LENGTH, longest if longest > 0 else _DEFAULT_LENGTH)
    if 0 < longest < length:
        message = f"--seq is {length}, but {type(model).__name__} has only {longest} positions."
        if not getattr(config.get_text_config(), "rope_parameters", None):
            raise UsageError(f"{message} Shorten it, or change the config.")
        _warn(message)
    return TrainingStep(model, _loss, {key: _integers(sizes.rows, length) for key in ("input_ids", "labels")})


def _loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> Any:
    return model(**batch).loss


def _class_name(name: str, table: dict[str, Any]) -> str:
    import transformers

    kind, listed = table["model_type"], table.get("architectures")
    named = str(listed[0]) if isinstance(listed, list) and listed else ""
    is_known = kind in transformers.CONFIG_MAPPING
    if "auto_map" in table and not (is_known and (not named or named in dir(transformers))):
        raise UsageError(
            f"{name} needs remote code, which Shardwise never runs. If you trust it, {_OWN_CODE}"
        )
    if not is_known:
        raise UsageError(
            f"transformers {transformers.__version__} has no model of type {kind[:80]!r}. "
            f"Upgrade it, or {_OWN_CODE}"
        )
    heads = [head for task in _tasks() for head in _listed(task.get(kind, ()))]
    if named in heads:
        return named
    if re.search("For[A-Z]", named) or not heads:
        raise _unknown_task(named[:80] or kind)
    return heads[0]


def _unknown_task(name: str) -> UsageError:
    return UsageError(f"{name} is neither a language model nor an image classifier. To plan it, {_OWN_CODE}")


def _tasks() -> tuple[Any, ...]:
    """The classes for each task, by type of model. A config that names no head gets the first of its type.

    BERT could also be a decoder, so the order matters.
    """
    from transformers.models.auto import modeling_auto as auto

    return (
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    )


def _classes(*tasks: Any) -> set[str]:
    return {name for task in tasks for names in task.values() for name in _listed(names)}


def _listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


# --- Batches that have shapes and no values, and warnings ---


def _integers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _warn_unused(**flags: int | None) -> None:
    for name, value in flags.items():
        if value is not None:
            _warn(f"--{name.replace('_', '-')} means nothing for this model, and is not used.")


def _warn(message: str) -> None:
    warnings.warn(message, ShardwiseWarning, stacklevel=1)
