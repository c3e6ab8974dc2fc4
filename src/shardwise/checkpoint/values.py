"""Python values as JSON and back, types intact. Only the types listed here exist, so loading runs no code.

What JSON cannot say is an object with one key, a tag that starts with `$`: `{"$tuple": [1, 2]}`.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoint.tensors import TensorMeta
from shardwise.errors import UsageError

DEEPEST = 64

_SEQUENCES: dict[str, type] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$size": torch.Size}
_MAPPINGS: dict[str, type] = {"$dict": dict, "$ordered": OrderedDict, "$counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_LEAVES: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$int": lambda digits: int(digits, 16),
    "$complex": complex,
    "$bytes": base64.b64decode,
    "$scalar": lambda body: np.frombuffer(bytes.fromhex(body[0]), body[1])[0],
    "$range": lambda bounds: range(*bounds),
    "$path": Path,
    "$dtype": lambda name: TensorMeta.parse(name, ()).dtype,
    "$device": torch.device,
}


def encode(value: Any, name: str, tensors: dict[str, Tensor], depth: int = 0) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, under their paths from `name`."""
    if depth > DEEPEST:
        raise UsageError(f"{name[:80]}... is nested over {DEEPEST} deep, or holds itself. Flatten it.")

    def inner(key: object, item: Any) -> Any:
        return encode(item, below(name, key), tensors, depth + 1)

    def keep(tensor: Tensor) -> str:
        assert name not in tensors
        tensors[name] = tensor
        return name

    kind = type(value)
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: inner(key, item) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        in_keys: dict[str, Tensor] = {}
        keys = encode(list(value), f"{name}/keys", in_keys, depth)
        if in_keys:
            raise UsageError(f"{name} has tensors for keys, which a load cannot find again. Key it by name.")
        return {_TAGS[kind]: [[key, inner(*pair)] for key, pair in zip(keys, value.items(), strict=True)]}
    if kind in (list, deque, *_SEQUENCES.values()):
        # A set's order changes from process to process, and the ranks compare what they encode.
        ordered = sorted(value, key=repr) if kind in (set, frozenset) else value
        items = [inner(index, item) for index, item in enumerate(ordered)]
        if kind is deque:
            return {"$deque": [items, value.maxlen]}
        return items if kind is list else {_TAGS[kind]: items}
    if isinstance(value, Tensor) and _is_dense(value):
        return {"$tensor": keep(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        array = np.asarray(value)
        if kind is not np.ndarray:
            return {"$scalar": [array.tobytes().hex(), array.dtype.str]}
        raw = torch.from_numpy(np.frombuffer(bytearray(array.tobytes()), np.uint8))
        return {"$array": [keep(raw), array.dtype.str, list(array.shape)]}
    return _encode_leaf(value, name)


def _encode_leaf(value: Any, name: str) -> Any:
    kind = type(value)
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is int:
        return value if value.bit_length() < 64 else {"$int": hex(value)}
    if value is None or kind in (bool, str):
        return value
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    if kind is torch.dtype:
        return {"$dtype": TensorMeta(value, ()).dtype_name}
    if kind in (complex, torch.device):
        return {f"${kind.__name__}": str(value)}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    what = "a tensor that is sparse, quantized or without data" if isinstance(value, Tensor) else None
    raise UsageError(
        f"{name} is {what or f'a {kind.__name__}'}, which a checkpoint cannot hold, since loading it would "
        "run code. Convert it to numbers, strings, dense tensors, arrays, lists and dicts, or give its owner "
        "state_dict and load_state_dict methods that do."
    )


def decode(value: Any, fetch: Callable[[str], Tensor]) -> Any:
    """The inverse of `encode`. `fetch` gives a tensor by its name."""
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    body: Any
    tag, body = next(iter(value.items()), ("", None))
    if not tag.startswith("$"):
        return {key: decode(item, fetch) for key, item in value.items()}
    if tag == "$tensor":
        return fetch(body)
    if tag == "$array":
        name, dtype, shape = body
        return np.frombuffer(fetch(name).numpy(), dtype).reshape(shape)  # Which refuses object arrays.
    if tag == "$deque":
        return deque(*decode(body, fetch))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(body, fetch)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(body, fetch))
    return _LEAVES[tag](body)


def tensors_in(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `value`, named as `encode` would. Other contents may be of any type."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple | deque) and depth < DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, below(name, key), depth + 1)


def below(name: str, key: object) -> str:
    """No two paths give one name: 1 and "1" differ, as do a["b/c"] and a["b"]["c"]."""
    bare = isinstance(key, str) and not key[:1].isdigit() and not set(key) & set("/@'\"(-")
    return f"{name}/{key if bare or type(key) is int else repr(key)}"


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
