"""All-gathers the ranks' rows of a tensor, or nested results and batches. Reading those runs no code.

A message is the length of a JSON header, the header, and the bytes of its tensors. In the header a container
is a list that starts with a tag, and a leaf is what `checkpoint.values` makes of it.

[Note: classes] A message only names a class. The reader imports nothing and calls no constructor: it fills
in a bare instance of a class that it already has. That is a class in its own value, or one that `_is_record`.
"""

import dataclasses
import datetime
import itertools
import json
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from shardwise._utils.wording import contrast
from shardwise.checkpoint import values
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator, compare, exchange_bytes
from shardwise.comm.staging import to_bytes, to_tensor
from shardwise.data.rows import Rows, fields_of, map_fields, mark_rows
from shardwise.errors import UsageError

# --- Gathering ---

_VALUE, _ERROR = b"v", b"e"
"""The first byte of what a rank sends, which says what the rest is."""


def join_rows(comm: Communicator, tensor: Tensor, device: torch.device) -> Tensor:
    """A rank with no rows need not know their shape or dtype. A scalar counts as one row."""
    tensor = torch.atleast_1d(tensor.detach()).to(device)
    notes = comm.exchange([str(tensor.dtype).removeprefix("torch."), *tensor.shape], "gather()")
    counts = [note[1] for note in notes]
    rows = {
        rank: (getattr(torch, dtype), tuple(shape))
        for rank, (dtype, count, *shape) in enumerate(notes)
        if count
    }
    if len(set(rows.values())) > 1:
        given = ((rank, f"gave {describe(dtype, ('*', *shape))}") for rank, (dtype, shape) in rows.items())
        raise UsageError(f"Cannot join rows that differ: {contrast(given)}. Pad them to one shape and dtype.")
    if not rows:
        return tensor.clone()
    dtype, shape = next(iter(rows.values()))
    joined = tensor.new_empty((sum(counts), *shape), dtype=dtype)
    comm.all_gather(joined, tensor if len(tensor) else joined[:0], counts=counts)
    return joined


def join_results(comm: Communicator, result: Any, rows: int, device: torch.device) -> Any:
    """Joins each tensor and list in a nested result. A rank with no rows learns what those are."""
    result = mark_rows(result, rows)
    fields = fields_of(result) if rows else []
    for field in fields:
        if not (field.ndim if isinstance(field, Tensor) else isinstance(field, list | tuple | None)):
            kind = "a scalar" if isinstance(field, Tensor | int | float) else f"a {type(field).__name__}"
            raise UsageError(
                f"predict joins the ranks' rows, and {kind} has none. Return tensors or lists with an entry "
                "for each row, such as the logits, and no cache (use_cache=False). "
                "For a mean, use run.evaluate."
            )
    skeleton = map_fields(lambda field: torch.empty(0) if isinstance(field, Tensor) else field, result)
    everyone = all_gather_objects(comm, skeleton if rows else None, "result", "predict()", device)
    skeletons = list(itertools.compress(everyone, comm.exchange(rows, "predict()")))
    if not skeletons:
        raise UsageError("No rank had a row to predict for. Pass a batch that is not empty.")
    if len({tuple(map(type, fields_of(skeleton))) for skeleton in skeletons}) > 1:
        raise UsageError("The ranks' predictions differ in structure. Return the same fields on every rank.")
    columns, own = zip(*map(fields_of, skeletons), strict=True), iter(fields)

    def join(field: Any) -> Any:
        column, mine = next(columns), next(own, field)
        if isinstance(field, Tensor):
            return join_rows(comm, mine, device)
        return None if field is None else type(field)(item for part in column for item in part)

    return map_fields(join, skeletons[0])


def all_gather_objects(
    comm: Communicator, value: object, name: str, label: str, device: torch.device
) -> list[Any]:
    """Every rank's `value`, which errors call `name`. If it fails on one rank, it raises on all."""
    try:
        message = Writer(value, name)
        own = _VALUE + message.data
    except UsageError as error:
        text = f"{label} cannot send rank {comm.rank}'s {name} to the other ranks: {error}"
        own = _ERROR + text.encode(errors="backslashreplace")
    notes = exchange_bytes(comm, own, label)
    _raise_any(note[1:].decode() for note in notes if note.startswith(_ERROR))

    reader, found, problem = Reader(message.classes, device), [], None
    try:
        for note in notes:
            found.append(reader.read(note[1:]))
    except UsageError as error:
        problem = f"In {label}, rank {comm.rank} cannot read rank {len(found)}'s {name}: {error}"
    _raise_any(compare(comm, problem, label))
    return found


def _raise_any(problems: Iterable[str | None]) -> None:
    if problem := next(filter(None, problems), None):
        raise UsageError(problem)


# --- Messages ---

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
        self.data = b"".join([_LENGTH.pack(len(header)), header, *map(_bytes_of, tensors.values())])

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


def _bytes_of(tensor: Tensor) -> bytes:
    plain = tensor.detach().cpu().as_subclass(Tensor).resolve_conj().resolve_neg()
    flat = plain.clone(memory_format=torch.contiguous_format).view(-1)
    return to_bytes(flat.view(torch.uint8)) if len(flat) else b""
