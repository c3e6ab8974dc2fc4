"""A global batch as a step's graph takes it: shapes for a capture, and pieces for each rank's program."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardwise._torch.tree import leaves, leaves_by_path, map_tensors
from shardwise.comm.communicator import Communicator
from shardwise.data.rows import has_rows
from shardwise.engine.batch_aliases import plain_alias
from shardwise.engine.batch_size import BatchSize
from shardwise.engine.batch_tensor import (
    BatchTensor,
    group_of,
    is_whole,
    local_of,
    shard_spec,
    to_local,
)
from shardwise.engine.global_batch import Needs, fetch_rows
from shardwise.errors import CaptureError
from shardwise.layout import Layout, Mesh, Replicate, Shard, ShardSpec, local_boxes
from shardwise.layout.local import take


class StepBatch:
    """The whole batch has the same values wherever its rows are taken to be. That matters only for speed,
    and for whether it can be cut into micro-batches."""

    def __init__(
        self,
        comm: Communicator,
        batch: Any,
        device: torch.device,
        samples: int | None = None,
        own_rows: Mapping[str, ShardSpec] | None = None,
    ) -> None:
        """`own_rows` names the plain tensors that hold only this rank's rows. Any other is whole."""
        self._comm, self._batch, self._device, self._own_rows = comm, batch, device, own_rows or {}
        found = leaves_by_path(batch, "batch")
        self.tensors = {path: each for path, each in found.items() if isinstance(each, Tensor)}
        specs = {path: spec for path, each in self.tensors.items() if (spec := shard_spec(each))}
        specs.update(self._own_rows)
        lengths = [spec.length for spec in specs.values()] or [
            len(each) for each in (*self.tensors.values(), *found.values()) if has_rows(each)
        ]
        self.rows = lengths[0] if lengths else 1
        self.samples = samples or self.rows
        self._specs = {path: spec for path, spec in specs.items() if spec.length == self.rows}
        self.dims = {
            path: self._specs[path].dim if path in self._specs else 0
            for path, each in self.tensors.items()
            if path in self._specs or (not each.is_nested and each.shape[:1] == (self.rows,))
        }
        """Where the tensors have their rows."""

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the whole batch's tensors."""
        return {
            path: tuple(
                self.rows if dim == self.dims.get(path) else size for dim, size in enumerate(each.shape)
            )
            for path, each in self.tensors.items()
        }

    @property
    def elements(self) -> int:
        """Of the tensors that have rows, on all ranks together."""
        return sum(math.prod(self.shapes[path]) for path in self.dims)

    @property
    def size(self) -> BatchSize:
        fields = [(path, self.tensors[path].dtype, shape) for path, shape in self.shapes.items() if shape]
        return BatchSize.of(fields, self.samples)

    def own_tensors(self) -> dict[str, Tensor]:
        """The plain ones that hold only this rank's rows."""
        return {path: self.tensors[path] for path in self._own_rows}

    def meta_batch(self) -> Any:
        """With tensors that have only a shape."""
        check_dense(self._batch)

        def to_meta(path: str, leaf: Tensor) -> Tensor:
            return torch.empty(
                self.shapes[path], dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad
            )

        return map_tensors(to_meta, self._batch, "batch")

    def joined(self) -> Any:
        """All of it, in plain tensors."""
        sizes = {id(each.batch_sizes) for each in _packed_sequences(self._batch)}

        def join(path: str, leaf: Tensor) -> Tensor:
            return leaf if id(leaf) in sizes else self.whole(path)

        return map_tensors(join, self._batch, "batch")

    def deliver(
        self,
        micro_batches: Sequence[tuple[range, Mapping[str, Layout]]],
        mesh: Mesh,
        cut: Mapping[str, Shard],
    ) -> list[dict[str, Tensor]]:
        """This rank's pieces of each micro-batch, given its rows and each tensor's layout on a stage.

        `cut` says how the micro-batches divide the tensors that have rows.
        """
        comm, delivered = self._comm, list[dict[str, Tensor]]({} for _ in micro_batches)
        for path in self.tensors:
            wanted = [(at, rows, own[path]) for at, (rows, own) in enumerate(micro_batches) if path in own]
            if not wanted:
                continue
            by_rows = Shard(self.dims[path]) if path in self._specs else None
            if by_rows:
                needs = _needs(tuple(each[1:] for each in wanted), by_rows, mesh, comm.world_size)
                pieces = self._fetch(path, needs)
            else:
                whole = self._whole(path)
                pieces = [_rows_of(whole, cut.get(path), rows, self.rows) for _, rows, _ in wanted]
            for (at, _, layout), piece in zip(wanted, pieces, strict=True):
                rest = tuple(Replicate() if each == by_rows else each for each in layout)
                delivered[at][path] = take(piece, rest, mesh, comm.rank % mesh.size).contiguous()
        return delivered

    def whole(self, path: str) -> Tensor:
        """One of its tensors, on every rank."""
        if path not in self._specs:
            return self._whole(path)
        return self._fetch(path, ((range(self.rows),),) * self._comm.world_size)[0]

    def own_repeated(self, path: str) -> Tensor | None:
        """One of its tensors, with this rank's rows in place of the others'. None if it has no rows here."""
        tensor, spec = self.tensors[path], self._specs.get(path)
        if spec is None:
            return self._whole(path) if is_whole(tensor) else None
        own = (local_of(tensor) if isinstance(tensor, BatchTensor) else tensor.detach()).to(self._device)
        if not (count := own.shape[spec.dim]):
            return None
        return own.index_select(spec.dim, torch.arange(self.rows, device=self._device) % count)

    def write(self, path: str, whole: Tensor) -> None:
        """Gives the script's tensor the values that the step has left in it."""
        self.tensors[path].detach().copy_(self.own_part(path, whole))

    def alias(self, path: str, whole: Tensor) -> Tensor:
        """What the script gets for a tensor of the batch that the step has kept, given its values."""
        return whole if path in self._own_rows else plain_alias(self.tensors[path], whole)

    def own_part(self, path: str, whole: Tensor) -> Tensor:
        """What goes with `tensors[path]`, of a tensor for the whole batch."""
        own = spec.take(whole, self._comm.rank) if (spec := self._own_rows.get(path)) else whole
        return own.to(self.tensors[path].device)

    def _whole(self, path: str) -> Tensor:
        tensor = self.tensors[path].detach()
        return (tensor.full_tensor() if isinstance(tensor, BatchTensor) else tensor).to(self._device)

    def _fetch(self, path: str, needs: Needs) -> list[Tensor]:
        tensor, spec = self.tensors[path].detach(), self._specs[path]
        local = to_local(tensor, spec, group_of(tensor)) if isinstance(tensor, BatchTensor) else tensor
        rows_first = local.to(self._device).movedim(spec.dim, 0).contiguous()
        return [each.movedim(0, spec.dim) for each in fetch_rows(self._comm, rows_first, spec, needs)]


def check_dense(batch: Any) -> None:
    if _packed_sequences(batch):
        raise CaptureError(
            "The batch has a PackedSequence, whose values decide which operators run, so the step cannot be "
            'captured. Pad the sequences and use a mask, or use strategy="zero3".'
        )
    for path, leaf in leaves_by_path(batch, "batch").items():
        if isinstance(leaf, Tensor) and (leaf.layout is not torch.strided or leaf.is_nested):
            raise CaptureError(
                f"{path} is a sparse or nested tensor, so the step cannot be captured. Make it dense, or use "
                'strategy="zero3".'
            )


def _packed_sequences(tree: Any) -> list[PackedSequence]:
    """Those in its containers, and in the attributes of its objects."""
    found = leaves(tree, lambda each: isinstance(each, PackedSequence) or not _is_container(each))
    inner = (getattr(each, "__dict__", {}).values() for each in found if not isinstance(each, Tensor))
    return [each for values in (found, *inner) for each in values if isinstance(each, PackedSequence)]


def _rows_of(whole: Tensor, by_rows: Shard | None, rows: range, total: int) -> Tensor:
    if by_rows is None:
        return whole
    spread: Tensor = whole.unflatten(by_rows.dim, (by_rows.groups, total, -1))
    return spread.narrow(by_rows.dim + 1, rows.start, len(rows)).flatten(by_rows.dim, by_rows.dim + 2)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping)


@functools.lru_cache(maxsize=64)
def _needs(wanted: tuple[tuple[range, Layout], ...], by_rows: Shard, mesh: Mesh, ranks: int) -> Needs:
    """Each rank's rows of some micro-batches. The stages of a pipeline all get the same."""
    stage = tuple(
        tuple(_needed(*each, by_rows, mesh, place) for each in wanted) for place in range(mesh.size)
    )
    return stage * (ranks // mesh.size)


def _needed(rows: range, layout: Layout, by_rows: Shard, mesh: Mesh, place: int) -> range:
    along = tuple(Shard(0) if each == by_rows else Replicate() for each in layout)
    boxes = local_boxes([len(rows)], along, mesh, place)
    return rows[boxes[0].start[0] :][: boxes[0].size[0]] if boxes else rows[:0]
