"""Tells what kind of thing MODEL is, and reads what can be read of it without torch."""

import gc
import importlib.util
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._utils.files import read_user_file
from shardwise._utils.host import no_collection
from shardwise._utils.schema import naming, parse_json
from shardwise._utils.wording import install_line
from shardwise.errors import UsageError
from shardwise.tools.plan import Sizes, TrainingStep

_LARGEST = 16 << 20  # A classifier's config lists its classes.
_DEEPEST = 16
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_KINDS = "Give a Hugging Face name, a folder with a config.json, or file.py:function."


class Config(NamedTuple):
    name: str
    table: dict[str, Any]

    def build(self, sizes: Sizes) -> TrainingStep:
        with no_collection():
            from shardwise.tools.plan.step import step_of_config

            step = step_of_config(self.name, self.table, sizes)
            gc.freeze()  # Torch and transformers have made a million objects that last.
        return step


class Function(NamedTuple):
    path: Path
    name: str

    def build(self, sizes: Sizes) -> TrainingStep:
        from shardwise.tools.plan.step import step_of_function

        return step_of_function(self.path, self.name, sizes)


def source_of(model: str) -> Config | Function:
    path = os.path.expanduser(model)
    file, _, function = path.rpartition(":")
    if file.endswith(".py"):
        if not os.path.isfile(file):
            raise UsageError(f"There is no file {file}. {_KINDS}")
        return Function(Path(file), function)
    if path.endswith(".py"):
        raise UsageError(f"Name the function that builds the model, as in {model}:build.")
    if not os.path.exists(path) and (not _HUB_NAME.fullmatch(model) or model.endswith(".json")):
        raise UsageError(f"There is no file or folder {model}. {_KINDS}")
    if not importlib.util.find_spec("transformers"):
        raise UsageError(f"A config needs the hf extra. Run: {install_line('hf')}")
    if os.path.isdir(path):
        path = os.path.join(path, "config.json")
    elif not os.path.exists(path):
        path = _downloaded(model)
    return Config(model, _read(path))


def _downloaded(name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "config.json")
    except Exception as error:  # Each version of the hub's client has its own, and so has its HTTP library.
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UsageError(
            f"There is no folder {name}, and Hugging Face gave no config.json by that name: "
            f"{reason.rstrip('.')}. Check the name, and for a gated model, run: hf auth login"
        ) from None


def _read(path: str) -> dict[str, Any]:
    text = read_user_file(path, "config", _LARGEST, remedy=_KINDS)
    with naming(f"Config {path}"):
        table = _inert(parse_json(text, last_key_wins=True), _DEEPEST)
    if not isinstance(table, dict) or not isinstance(table.get("model_type"), str):
        raise UsageError(f"{path} names no model_type, so it is no Hugging Face model's config. {_KINDS}")
    return table


def _inert(value: Any, depth: int) -> Any:
    """Without the keys that can name a kernel on the hub, which transformers would fetch and run."""
    if not depth:
        raise UsageError(f"It is nested too deeply: the limit is {_DEEPEST}.")
    if isinstance(value, list):
        return [_inert(each, depth - 1) for each in value]
    if isinstance(value, dict):
        kept = (key for key in value if "_implementation" not in key and key != "trust_remote_code")
        return {key: _inert(value[key], depth - 1) for key in kept}
    return value
