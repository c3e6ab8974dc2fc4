"""Brings the ranks' boxes together on rank 0, one tensor at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.checkpoint import WriteItem

from shardwise.checkpoint.held import Held, window
from shardwise.checkpoint.planners import BoxSavePlanner, forms_in
from shardwise.checkpoint.together import EXPORT
from shardwise.comm.communicator import Communicator

_TAG = (1 << 22) - 1  # Out of the way of the script's own messages.


class Collector:
    """Every rank must make the same calls."""

    def __init__(self, comm: Communicator, tensors: Mapping[str, Held]) -> None:
        self._comm, self._planner = comm, BoxSavePlanner(spread=False)
        plans, metadata = self._planner.share_out(comm, tensors, EXPORT)
        self.forms = forms_in(metadata)
        self._items: dict[str, list[tuple[int, WriteItem]]] = {name: [] for name in self.forms}
        for holder, plan in enumerate(plans):
            for item in plan.items:
                self._items[item.index.fqn].append((holder, item))

    def whole(self, name: str) -> Tensor:
        """The tensor on rank 0, and an empty one elsewhere."""
        comm, form = self._comm, self.forms[name]
        # No rank runs ahead, so none waits for longer than rank 0 takes to write one tensor.
        comm.barrier()
        whole = torch.empty(form.shape if comm.rank == 0 else 0, dtype=form.dtype, device="cpu")
        for holder, item in self._items[name]:
            if comm.rank == 0:
                assert item.tensor_data is not None
                room = window(whole, item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes)
                if holder == 0:
                    room.copy_(self._planner.resolve_data(item))
                else:
                    comm.recv(room, holder, tag=_TAG)
            elif comm.rank == holder:
                comm.send(self._planner.resolve_data(item).cpu(), 0, tag=_TAG)
        return whole
