"""A Hugging Face model from its config, and a training step for it. Only transformers' own code runs."""

import re
import warnings
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto as auto

from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.tools.plan.batches import DEFAULT_LENGTH, DEFAULT_SIDE, floats, integers, warn_unused
from shardwise.tools.plan.source import Sizes, TrainingStep

_MOST_LAYERS = 2048
_IMAGES = auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
# Where a config names no head, the first that its type has. BERT could also be a decoder.
_TASKS: tuple[Any, ...] = (
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    _IMAGES,
)
_OWN_CODE = "build it in a function that returns (model, loss_fn, batch), and give file.py:function."


def model_of(name: str, table: dict[str, Any]) -> nn.Module:
    """On `meta`, in fp32, whatever the type in which its weights were published."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    kind = _class_name(name, table)
    if "quantization_config" in table:
        warnings.warn(
            f"{name} is quantized, but is planned as if it were not.", ShardwiseWarning, stacklevel=1
        )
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
    return model.float().train()


def step_of(model: Any, sizes: Sizes) -> TrainingStep:
    config, kinds = model.config, {each.__name__ for each in type(model).__mro__}
    if not kinds & _classes(*_TASKS):
        raise _unknown_task(type(model).__name__)
    if kinds & _classes(_IMAGES):
        warn_unused(seq=sizes.seq)
        side = sizes.image_size or getattr(config, "image_size", DEFAULT_SIDE)
        shape = (
            sizes.rows,
            getattr(config, "num_channels", 3),
            *([side] * 2 if isinstance(side, int) else side),
        )
        batch = {"pixel_values": floats(*shape), "labels": integers(sizes.rows)}
        return TrainingStep(model, _loss, batch)
    warn_unused(image_size=sizes.image_size)
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    length = sizes.seq or min(DEFAULT_LENGTH, longest if longest > 0 else DEFAULT_LENGTH)
    if 0 < longest < length:
        message = f"--seq is {length}, but {type(model).__name__} has only {longest} positions."
        if not getattr(config.get_text_config(), "rope_parameters", None):
            raise UsageError(f"{message} Shorten it, or change the config.")
        warnings.warn(message, ShardwiseWarning, stacklevel=1)
    return TrainingStep(model, _loss, {key: integers(sizes.rows, length) for key in ("input_ids", "labels")})


def _loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> Any:
    return model(**batch).loss


def _class_name(name: str, table: dict[str, Any]) -> str:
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
    heads = [head for task in _TASKS for head in _listed(task.get(kind, ()))]
    if named in heads:
        return named
    if re.search("For[A-Z]", named) or not heads:
        raise _unknown_task(named[:80] or kind)
    return heads[0]


def _unknown_task(name: str) -> UsageError:
    return UsageError(f"{name} is neither a language model nor an image classifier. To plan it, {_OWN_CODE}")


def _classes(*tasks: Any) -> set[str]:
    return {name for task in tasks for names in task.values() for name in _listed(names)}


def _listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
