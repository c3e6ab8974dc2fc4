"""The records of many TFRecord files, as one dataset."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardwise.data.files.finding import Handles, Paths, find_files, unreadable
from shardwise.data.reader import Reader, Shortcut
from shardwise.data.tfrecord import example, framing
from shardwise.data.tfrecord.example import parse_together
from shardwise.errors import DataError, UsageError


class TFRecords(Reader):
    """Gives a dict for each record, whose checksums are verified as it is read.

    Numbers come as int64 or float32 tensors, bytes as a list, and a feature with no kind as None. The feature
    lists of a `SequenceExample` come beside its context, each as a list of such values.

    Args:
        paths: Files, folders or patterns, plain or compressed with GZIP or ZLIB.
        index: DALI's `.idx` files, in the same order. By default one that lies beside its file is used, or
            else an index is built and cached.
        features: The names to keep. By default, all.
        defaults: Values for features that a record lacks.
        raw: Gives each record's bytes, unparsed.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        index: Paths | None = None,
        features: Iterable[str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        raw: bool = False,
    ) -> None:
        if not isinstance(features, Iterable | None):
            raise UsageError(f"features must be a list of the names to keep, not {features!r}.")
        self.files = find_files(paths, ignoring=(".idx", ".json"))
        indexes = list(map(_index_beside, self.files)) if index is None else find_files(index)
        if len(indexes) != len(self.files):
            raise UsageError(
                f"There are {len(self.files)} files but {len(indexes)} indexes. Give one for each."
            )
        self._wanted = (
            None if features is None else set([features] if isinstance(features, str) else features)
        )
        self._defaults = {
            name: example.as_feature(name, value)
            for name, value in (defaults or {}).items()
            if self._wanted is None or name in self._wanted
        }
        self._is_raw = raw
        self._plain_files, offsets = zip(*map(framing.locate, self.files, indexes), strict=True)
        self._offsets = np.concatenate(offsets)
        self._starts = np.cumsum([0, *(len(each) - 1 for each in offsets)])
        self._handles = Handles()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def shortcut(self) -> Shortcut | None:
        return None if self._is_raw else Shortcut(self._parse, example.collate, self._read_batch)

    def _read(self, index: int) -> Any:
        record = self._parse(index)
        return (
            record if self._is_raw else {name: example.with_tensors(value) for name, value in record.items()}
        )

    def _read_batch(self, indices: list[int]) -> Any:
        return parse_together(self._payloads(indices), self._wanted, self._defaults)

    def _payloads(self, indices: list[int]) -> list[bytes]:
        files = self._starts.searchsorted(at := np.array(indices), "right") - 1
        at += files  # Each file has one offset more than it has records.
        offsets = self._offsets[at]
        sizes = (self._offsets[at + 1] - offsets).tolist()
        paths = map(self._plain_files.__getitem__, files.tolist())
        return framing.payloads_of(self._handles.read(paths, offsets.tolist(), sizes), sizes)

    def _parse(self, index: int) -> Any:
        file = int(self._starts.searchsorted(index, "right")) - 1
        number = index - int(self._starts[file])
        try:
            (payload,) = self._payloads([index])
            if self._is_raw:
                return payload
            record = example.parse(payload, self._wanted)
        except framing.BadRecord as cause:
            raise DataError(f"{self.files[file]}, record {number:,}: {cause}.") from None
        except OSError as error:
            raise unreadable(self.files[file], error) from None
        for name, default in self._defaults.items():
            record[name] = example.or_default(record.get(name), default)
        if self._wanted and (missing := self._wanted - record.keys()):
            raise DataError(
                f"{self.files[file]}, record {number:,}: it has no feature {min(missing)!r}. "
                "Correct features=, or give it a value in defaults=."
            )
        return record


def _index_beside(path: str) -> str | None:
    """`train.idx` may belong to `train.tfrecord`, but not to each of `train.0` and `train.1`."""
    stem, suffix = os.path.splitext(path)
    names = [f"{path}.idx"] + [f"{stem}.idx"] * suffix.lower().startswith(".tfrec")
    return next(filter(os.path.isfile, names), None)
