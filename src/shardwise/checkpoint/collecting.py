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
    """Every rank builds one. Rank 0 then asks for tensors in any order, while the others `serve`."""

    def __init__(self, comm: Communicator, tensors: Mapping[str, Held]) -> None:
        self._comm, self._planner = comm, BoxSavePlanner(spread=False)
        plans, metadata = self._planner.share_out(comm, tensors, EXPORT)
        self.forms = forms_in(metadata)
        self._items: dict[str, list[tuple[int, WriteItem]]] = {name: [] for name in self.forms}
        for holder, plan in enumerate(plans):
            for item in plan.items:
                self._items[item.index.fqn].append((holder, item))

    def whole(self, name: str) -> Tensor:
        form = self.forms[name]
        whole = torch.empty(form.shape, dtype=form.dtype, device="cpu")
        self._request(name)
        for holder, item in self._items[name]:
            assert item.tensor_data is not None
            room = window(whole, item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes)
            if holder == 0:
                room.copy_(self._planner.resolve_data(item))
            else:
                self._comm.recv(room, holder, tag=_TAG)
        return whole

    def keep_alive(self) -> None:
        """Starts the other ranks' timeouts anew, while rank 0 works alone."""
        self._request("")

    def finish(self) -> None:
        self._request(None)

    def serve(self) -> None:
        """Returns when rank 0 calls `finish`."""
        while (name := self._request(None)) is not None:
            for holder, item in self._items.get(name, ()):
                if holder == self._comm.rank:
                    self._comm.send(self._planner.resolve_data(item).cpu(), 0, tag=_TAG)

    def _request(self, name: str | None) -> str | None:
        """Rank 0's `name`. No rank runs ahead, so none waits for longer than one tensor takes to write."""
        requested: str | None = self._comm.exchange(name, EXPORT)[0]
        return requested
