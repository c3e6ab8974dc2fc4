"""Parses `Example` and `SequenceExample`, one at a time or a batch at once."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from shardwise._torch.tree import map_only
from shardwise.data.rows import Rows
from shardwise.errors import UsageError

# An `Example` is a `SequenceExample` without its feature lists.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type { name: "Steps" field { name: "steps" number: 1 label: LABEL_REPEATED type_name: "Feature" } }
message_type {
  name: "NamedFeature"
  field { name: "name" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
}
message_type {
  name: "NamedSteps"
  field { name: "name" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Steps" }
}
message_type {
  name: "Features" field { name: "all" number: 1 label: LABEL_REPEATED type_name: "NamedFeature" }
}
message_type { name: "Lists" field { name: "all" number: 1 label: LABEL_REPEATED type_name: "NamedSteps" } }
message_type {
  name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
  field { name: "lists" number: 2 type_name: "Lists" }
}
# The same bytes, as `parse_batch` reads them.
message_type {
  name: "Entries"
  field { name: "names" number: 1 label: LABEL_REPEATED type: TYPE_STRING }
  field { name: "values" number: 2 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type { name: "Table" field { name: "all" number: 1 type_name: "Entries" } }
message_type {
  name: "Batch"
  field { name: "features" number: 1 type_name: "Table" }
  field { name: "lists" number: 2 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type { name: "Packed" field { name: "rows" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type {
  name: "Column"
  field { name: "float32" number: 2 type_name: "Packed" }
  field { name: "int64" number: 3 type_name: "Packed" }
}
"""


def _message_types(*names: str) -> list[Any]:
    pool = descriptor_pool.DescriptorPool()  # Our own, so that the names cannot clash with TensorFlow's.
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


_Example, _Feature, _Batch, _Column = _message_types("Example", "Feature", "Batch", "Column")

# --- One record ---

_NO_EXAMPLE = "it is no Example or SequenceExample. To get its bytes, pass raw=True"


class BadRecord(Exception):
    """Its text is the cause. Whoever catches it knows the file and the record."""


def parse(payload: bytes, wanted: Collection[str] | None, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers come as arrays, bytes as a list, a feature of no kind as None, and a feature list as a list."""
    try:
        example = _Example.FromString(payload)
    except DecodeError:
        raise BadRecord(_NO_EXAMPLE) from None
    record = {
        each.name: _values(each.value)
        for each in example.features.all
        if wanted is None or each.name in wanted
    }
    if example.HasField("lists"):
        lists = {
            each.name: each.value.steps for each in example.lists.all if wanted is None or each.name in wanted
        }
        if both := sorted(record.keys() & lists):
            raise BadRecord(f"{both[0]!r} is both a feature and a feature list. Leave it out of features=")
        record |= {name: list(map(_values, steps)) for name, steps in lists.items()}
    if not record and len(UnknownFieldSet(example)):
        raise BadRecord(_NO_EXAMPLE)
    for name, default in defaults.items():
        record[name] = _or_default(record.get(name), default)
    if wanted and (missing := set(wanted) - record.keys()):
        raise BadRecord(
            f"it has no feature {min(missing)!r}. Correct features=, or give it a value in defaults="
        )
    return record


def with_tensors(value: Any) -> Any:
    return map_only(np.ndarray, torch.from_numpy, value)


def collate(records: list[Mapping[str, Any]]) -> dict[str, Any]:
    names = sorted(set().union(*records))
    return {name: _collate_feature(name, [record.get(name) for record in records]) for name in names}


def _collate_feature(name: str, column: list[Any]) -> Any:
    """Numbers are stacked. Bytes and feature lists stay an entry for each sample."""
    kinds = {(each.dtype, len(each)) if type(each) is np.ndarray else type(each) for each in column}
    if kinds == {list}:
        return Rows(with_tensors(column))
    if type(None) in kinds:
        raise UsageError(f"Some records have no {name!r}. Give it a value in defaults=, or choose features=.")
    if len(kinds) > 1:
        raise UsageError(
            f"The records' {name!r} differ in length or type. Pad them in a collate_fn, or set features=."
        )
    return torch.from_numpy(np.array(column))


def _or_default(value: Any, default: Any) -> Any:
    return copy.copy(default) if default is not None and (value is None or not len(value)) else value


def as_feature(name: str, default: Any) -> Any:
    values = np.atleast_1d(np.array(default, dtype=object)).tolist()
    if all(isinstance(value, str | bytes) for value in values):
        return [value.encode() if isinstance(value, str) else value for value in values]
    if (numbers := np.array(values)).dtype.kind not in "biuf" or numbers.ndim != 1:
        raise UsageError(
            f"The default of {name!r} must be a number or bytes, or a list of either, not {default!r}."
        )
    return numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int64)


def _values(feature: Any) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = getattr(feature, kind).value
    return values[:] if kind == "bytes" else np.array(values, kind)


# --- A batch at once ---

_END = "\0end"  # A feature that is put after each record, to show where it ends.
_ENDING = _Batch(features={"all": {"names": [_END], "values": [b""]}}).SerializeToString()


def parse_batch(
    payloads: list[bytes], wanted: Collection[str] | None, defaults: Mapping[str, Any]
) -> dict[str, Any] | None:
    """What `collate` gives, or None if the records are not all plain and of the same features.

    It takes a few calls, where one record at a time would take several for each feature. Protobuf merges
    messages that are joined end to end. Under a schema that declares a repeated message single, and its
    fields repeated, the batch's features therefore come out as flat lists.
    """
    merged = _Batch.FromString(_ENDING.join([*payloads, b""]))
    names, values = merged.features.all.names[:], merged.features.all.values[:]
    width, count = names.index(_END) + 1, len(payloads)
    features = sorted(names[: width - 1])
    if merged.lists or not features or len(values) != len(names) or len(names) != width * count:
        return None
    if names != names[:width] * count:  # TensorFlow writes a record's features in any order.
        starts = range(0, len(names), width)
        order = [i for at in starts for i in sorted(range(at, at + width), key=names.__getitem__)]
        names, values = [names[i] for i in order], [values[i] for i in order]
    lacking = {*(wanted or ()), *defaults} - {*features}
    if names != names[:width] * count or len(set(features)) < width - 1 or lacking:
        return None

    return {
        name: _parse_column(name, values[names.index(name) :: width], defaults.get(name))
        for name in features
        if wanted is None or name in wanted
    }


def _parse_column(name: str, column: list[bytes], default: Any) -> Any:
    if (numbers := _numbers(column)) is not None:
        return torch.from_numpy(numbers)
    return _collate_feature(
        name, [_or_default(_values(_Feature.FromString(each)), default) for each in column]
    )


def _numbers(column: list[bytes]) -> npt.NDArray[Any] | None:
    """The column as a matrix, if every row is packed numbers, and as many as the others."""
    merged = _Column.FromString(b"".join(column))
    floats, integers = merged.float32.rows[:], merged.int64.rows[:]
    if len(floats) == len(column) and len(set(map(len, floats))) == 1 and floats[0]:
        return np.frombuffer(b"".join(floats), "<f4").astype(np.float32).reshape(len(column), -1)
    return _varints(integers) if len(integers) == len(column) else None


def _varints(rows: list[bytes]) -> npt.NDArray[np.int64] | None:
    """Each number is groups of 7 bits, the lowest first. All bytes but its last have the top bit set."""
    data = np.frombuffer(b"".join(rows), np.uint8)
    ends = np.flatnonzero(data < 128)
    each, extra = divmod(len(ends), len(rows))
    if extra or not each or not np.array_equal(ends[each - 1 :: each] + 1, np.cumsum(list(map(len, rows)))):
        return None
    # From each number's last byte backwards. A byte without the top bit belongs to the number before.
    numbers, goes_on = data.take(ends).astype(np.int64), np.ones(len(ends), np.bool_)
    for _ in range(10):
        ends -= 1
        earlier = data.take(ends)  # Before the first byte lies the very last, which ends a number.
        goes_on &= earlier >= 128
        if not goes_on.any():
            return numbers.reshape(len(rows), each)
        numbers <<= goes_on * np.uint8(7)
        numbers |= (earlier & 127) * goes_on
    return None
