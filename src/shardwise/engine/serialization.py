"""Turns nested results and batches into messages for other ranks, and back. Reading one runs no code.

A message is the length of a JSON header, the header, and the bytes of its tensors. In the header a container
is a list that starts with a tag, and a leaf is what `checkpoint.values` makes of it.

[Note: classes] A message only names a class. The reader imports nothing and calls no constructor: it fills
in a bare instance of a class that it already has. That is a class in its own value, or one that `_is_record`.
"""

import dataclasses
import datetime
import json
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoint import values
from shardwise.checkpoint.tensors import TensorMeta, bytes_of
from shardwise.comm.staging import to_tensor
from shardwise.data.rows import Rows
from shardwise.errors import UsageError

_LENGTH = struct.Struct("<Q")
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, Rows, set, frozenset, deque)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
# Each is made again from its `str`.
_TEXTS: dict[type, Callable[[str], Any]] = {
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    Decimal: Decimal,
    UUID: UUID,
}
_PARSERS = {kind.__name__: parse for kind, parse in _TEXTS.items()}
_KNOWN_RECORDS = {
    "types.SimpleNamespace",
    "collections.UserDict",
    "transformers.tokenization_utils_base.BatchEncoding",
    "transformers.feature_extraction_utils.BatchFeature",
    "transformers.image_processing_base.BatchFeature",
}
_REMEDY = "Use tensors, arrays, numbers and strings, in lists, tuples, dicts, named tuples or dataclasses."


class Writer:
    """Makes one message. `name` is what errors call the value."""

    def __init__(self, value: object, name: str) -> None:
        self.classes: dict[str, type] = {}
        """Those that the message names."""
        self._tensors: dict[int, Tensor] = {}
        self._arrays: dict[str, Tensor] = {}
        tree = self._write(value, name, 0)
        tensors = {str(key): tensor for key, tensor in self._tensors.items()} | self._arrays
        metas = [
            [key, TensorMeta(each.dtype, ()).dtype_name, each.shape, each.is_cpu, each.requires_grad]
            for key, each in tensors.items()
        ]
        header = json.dumps([tree, metas], separators=(",", ":")).encode()
        self.data = b"".join([_LENGTH.pack(len(header)), header, *map(bytes_of, tensors.values())])

    def _write(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str, float):
            return value
        if depth > values.DEEPEST:
            raise UsageError(
                f"{path[:80]}... is nested over {values.DEEPEST} deep, or holds itself. Flatten it."
            )

        def items(sequence: Any) -> list[Any]:
            return [self._write(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(sequence)]

        def pairs(mapping: Any) -> list[Any]:
            return [
                [
                    self._write(key, f"a key of {path}", depth + 1),
                    self._write(item, f"{path}[{key!r}]", depth + 1),
                ]
                for key, item in mapping.items()
            ]

        if kind in _SEQUENCES.values():
            return [kind.__name__, items(value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, pairs(value)]
        if kind in _TEXTS:
            return [kind.__name__, str(value)]
        if kind is np.ndarray and value.dtype == object:
            return ["objects", items(value.flat), value.shape]
        if isinstance(value, Enum) and value.name in kind.__members__:
            return ["member", self._name(kind), value.name]
        if _is_named_tuple(kind):
            return ["named", self._name(kind), items(value)]
        is_mapping = isinstance(value, Mapping) and hasattr(value, "__dict__")
        if is_mapping or dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
            entries = pairs(value) if isinstance(value, dict) else []
            return ["record", self._name(kind), entries, self._attributes(value, path, depth)]
        return self._leaf(value, path)

    def _attributes(self, record: Any, path: str, depth: int) -> dict[str, Any]:
        fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
        found = {each.name: getattr(record, each.name) for each in fields if hasattr(record, each.name)}
        found |= getattr(record, "__dict__", {})
        if "_encodings" in found and not fields:  # A BatchEncoding's native objects, for one rank's rows.
            found["_encodings"] = None
        return {name: self._write(item, f"{path}.{name}", depth + 1) for name, item in found.items()}

    def _leaf(self, value: Any, path: str) -> Any:
        found: dict[str, Tensor] = {}
        key = str(id(value)) if isinstance(value, Tensor) else f"array {len(self._arrays)}"
        try:
            leaf = values.encode(value, key, found)
        except UsageError:
            what = "a tensor that is not dense" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UsageError(f"{path} is {what}, which only a pickle could carry. {_REMEDY}") from None
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value  # Sent once, though a ModelOutput holds it twice.
        else:
            self._arrays |= found
        return leaf

    def _name(self, kind: type) -> str:
        self.classes[_full_name(kind)] = kind
        return _full_name(kind)


class Reader:
    """Reads messages. `classes` are those in this rank's own value. A sender's GPU becomes `device`."""

    def __init__(self, classes: Mapping[str, type], device: torch.device) -> None:
        self._classes, self._device = dict(classes), device
        self._tensors: dict[str, Tensor] = {}

    def read(self, data: bytes) -> Any:
        try:
            start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            tree, metas = json.loads(data[_LENGTH.size : start])
            self._tensors = {}
            for key, dtype, shape, is_cpu, requires_grad in metas:
                meta = TensorMeta.parse(dtype, shape)
                tensor = to_tensor(data[start : start + meta.nbytes])
                tensor = tensor.view(meta.dtype) if len(tensor) else tensor.to(meta.dtype)
                tensor = tensor.reshape(meta.shape).to("cpu" if is_cpu else self._device)
                self._tensors[key] = tensor.requires_grad_(requires_grad)
                start += meta.nbytes
            return self._read(tree)
        except UsageError:
            raise
        except Exception:
            raise UsageError(
                "it is not in Shardwise's format, and was not loaded. Use one version on all hosts."
            ) from None

    def _read(self, node: Any) -> Any:
        match node:
            case [tag, items] if tag in _SEQUENCES:
                return _SEQUENCES[tag](map(self._read, items))
            case [tag, pairs] if tag in _MAPPINGS:
                mapping = _MAPPINGS[tag]()
                mapping.update({self._read(key): self._read(item) for key, item in pairs})
                return mapping
            case [tag, text]:
                return _PARSERS[tag](text)
            case ["objects", items, shape]:
                return np.fromiter(map(self._read, items), object, len(items)).reshape(shape)
            case ["member", name, member]:
                return self._class(name).__members__[member]
            case ["named", name, items]:
                kind, items = self._class(name), list(map(self._read, items))
                return kind(items) if _is_torch_result(kind) else tuple.__new__(kind, items)
            case ["record", name, pairs, attributes]:
                return self._record(self._class(name), pairs, attributes)
            case list():
                raise ValueError("an unknown tag")
        return values.decode(node, self._tensors.__getitem__)

    def _record(self, kind: type, pairs: list[Any], attributes: dict[str, Any]) -> Any:
        bases = (OrderedDict, dict, SimpleNamespace, object)
        base: Any = next(each for each in bases if issubclass(kind, each))
        record = base.__new__(kind)
        for key, item in pairs:
            base.__setitem__(record, self._read(key), self._read(item))
        for name, item in attributes.items():
            if isinstance(slot := getattr(kind, name, None), MemberDescriptorType):
                slot.__set__(record, self._read(item))
            else:
                vars(record)[name] = self._read(item)
        return record

    def _class(self, name: str) -> Any:
        """See [Note: classes]."""
        if name not in self._classes:
            found = [each for each in _subclasses(object) if _full_name(each) == name and _is_record(each)]
            if not found:
                raise UsageError(
                    f"it holds a {name}, which this rank cannot make. Use a dict, or a dataclass or "
                    "named tuple that is defined on every rank, outside the function."
                )
            self._classes[name] = found[-1]  # The latest, if a notebook has defined it again.
        return self._classes[name]


def _is_record(kind: type) -> bool:
    """Whether instances are only data, so that a peer may choose the class as well as the fields."""
    if any("__call__" in vars(each) or "__del__" in vars(each) for each in kind.__mro__):
        return False
    return (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, Enum)
        or _is_named_tuple(kind)
        or _full_name(kind) in _KNOWN_RECORDS
    )


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or _is_torch_result(kind))


def _is_torch_result(kind: type) -> bool:
    """Such as that of `topk`."""
    return kind.__module__ == "torch.return_types"


def _full_name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}.{kind.__qualname__}"


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for each in children:
        if each.__base__ is kind:  # Once, though it has several bases.
            yield each
            yield from _subclasses(each)
