"""A global batch as a step's graph takes it: shapes for a capture, and pieces for each rank's program."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardwise._torch.tree import leaves, leaves_by_path, map_with_path
from shardwise.comm.communicator import Communicator
from shardwise.data.rows import cut_rows, has_rows, map_fields
from shardwise.engine.batch_tensor import BatchTensor, group_of, shard_spec, to_local
from shardwise.engine.global_batch import fetch_rows
from shardwise.errors import CaptureError
from shardwise.layout import Layout, Mesh, Replicate, Shard, ShardSpec, local_boxes
from shardwise.layout.local import take


class StepBatch:
    """The whole batch has the same values wherever its rows are taken to be. That matters only for cutting
    it into micro-batches, which `micro_batches.py` checks."""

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
        self._dims = {
            path: self._specs[path].dim if path in self._specs else 0
            for path, each in self.tensors.items()
            if path in self._specs or (not each.is_nested and each.shape[:1] == (self.rows,))
        }

    @property
    def is_batch_first(self) -> bool:
        return not any(self._dims.values())

    @property
    def elements(self) -> int:
        """Of the tensors that have rows, on all ranks together."""
        return sum(self._shape(path, self.rows).numel() for path in self._dims)

    def own_tensors(self) -> dict[str, Tensor]:
        """The plain ones that hold only this rank's rows."""
        return {path: self.tensors[path] for path in self._own_rows}

    def meta_batch(self, rows: range) -> Any:
        """These rows, with tensors that have only a shape."""
        check_dense(self._batch)

        def to_meta(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            shape = self._shape(path, len(rows))
            return torch.empty(shape, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad)

        def cut(field: Any) -> Any:
            return cut_rows(field, rows) if _is_list(field) and len(field) == self.rows else field

        whole = map_with_path(to_meta, self._batch, "batch")
        return whole if len(rows) == self.rows else map_fields(cut, whole)

    def signature(self, with_lists: bool) -> int:
        """Equal for batches that differ only in tensor sizes and values, and perhaps in their lists."""
        batch = self.meta_batch(range(self.rows))
        if not with_lists:
            batch = map_fields(lambda field: None if _is_list(field) else field, batch)
        described = [
            (path, (each.dtype, each.ndim, self._dims.get(path)) if isinstance(each, Tensor) else each)
            for path, each in leaves_by_path(batch, "batch").items()
        ]
        return hash(re.sub(r" at 0x\w+", "", repr(described)))  # Addresses would set the ranks apart.

    def joined(self) -> Any:
        """All of it, in plain tensors."""
        needs = [[range(self.rows)]] * self._comm.world_size
        sizes = {id(each.batch_sizes) for each in _packed_sequences(self._batch)}

        def join(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or id(leaf) in sizes:
                return leaf
            return self._fetch(path, needs)[0] if path in self._specs else self._whole(path)

        return map_with_path(join, self._batch, "batch")

    def deliver(
        self, micro_batches: Sequence[tuple[range, Mapping[str, Layout]]], mesh: Mesh
    ) -> list[dict[str, Tensor]]:
        """This rank's pieces of each micro-batch, given its rows and each tensor's layout on a stage."""
        comm, delivered = self._comm, list[dict[str, Tensor]]({} for _ in micro_batches)
        for path in self.tensors:
            wanted = [(at, rows, own[path]) for at, (rows, own) in enumerate(micro_batches) if path in own]
            if not wanted:
                continue
            by_rows = Shard(self._dims[path]) if path in self._specs else None
            if by_rows:
                needs = [
                    [_needed(*each[1:], by_rows, mesh, rank % mesh.size) for each in wanted]
                    for rank in range(comm.world_size)
                ]
                pieces = self._fetch(path, needs)
            else:
                whole = self._whole(path)
                pieces = [cut_rows(whole, rows) if path in self._dims else whole for _, rows, _ in wanted]
            for (at, _, layout), piece in zip(wanted, pieces, strict=True):
                rest = tuple(Replicate() if each == by_rows else each for each in layout)
                delivered[at][path] = take(piece, rest, mesh, comm.rank % mesh.size).contiguous()
        return delivered

    def gradient(self, path: str, terms: list[Tensor]) -> Tensor:
        """That of `tensors[path]`, from each micro-batch's."""
        total = torch.cat(terms, self._dims[path]) if path in self._dims else torch.stack(terms).sum(0)
        if spec := self._own_rows.get(path):
            total = spec.take(total, self._comm.rank)
        return total.to(self.tensors[path].device)

    def _shape(self, path: str, rows: int) -> torch.Size:
        sizes = enumerate(self.tensors[path].shape)
        return torch.Size([rows if dim == self._dims.get(path) else size for dim, size in sizes])

    def _whole(self, path: str) -> Tensor:
        tensor = self.tensors[path].detach()
        return (tensor.full_tensor() if isinstance(tensor, BatchTensor) else tensor).to(self._device)

    def _fetch(self, path: str, needs: list[list[range]]) -> list[Tensor]:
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


def _is_list(field: Any) -> bool:
    return has_rows(field) and not isinstance(field, Tensor)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping)


def _needed(rows: range, layout: Layout, by_rows: Shard, mesh: Mesh, place: int) -> range:
    along = tuple(Shard(0) if each == by_rows else Replicate() for each in layout)
    boxes = local_boxes([len(rows)], along, mesh, place)
    return rows[boxes[0].start[0] :][: boxes[0].size[0]] if boxes else rows[:0]
