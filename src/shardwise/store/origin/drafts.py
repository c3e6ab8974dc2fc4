"""Lets every rank run the same initialisation of a whole model, with only a few tensors whole at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.comm.communicator import Communicator
from shardwise.comm.staging import as_bytes
from shardwise.layout import chunk


class Desk:
    """The drafts that are whole, the last used last. The ranks run the same operators, so theirs agree."""

    def __init__(self, comm: Communicator, room: int) -> None:
        self.comm, self._room = comm, room
        self._open: dict[Draft, None] = {}
        self._nbytes = 0

    def use(self, draft: "Draft") -> None:
        self.remove(draft)
        self._open[draft] = None
        self._nbytes += draft.like.nbytes

    def remove(self, draft: "Draft") -> None:
        if draft in self._open:
            del self._open[draft]
            self._nbytes -= draft.like.nbytes

    def tidy(self) -> None:
        while self._nbytes > self._room and len(self._open) > 1:
            next(iter(self._open)).close()

    def clear(self) -> None:
        while self._open:
            next(iter(self._open)).close()


class Draft:
    """A tensor that is being initialised. While it is off the desk, each rank keeps a part of it.

    What has no value yet is NaN, which also marks whatever is computed from it. A type that has no NaN
    gets its values only from a write that replaces all of them.
    """

    def __init__(self, name: str, like: Tensor, desk: Desk, start: Callable[[], Tensor] | None) -> None:
        self.name, self.device, self._desk, self._start = name, desk.comm.device, desk, start
        self.like = torch.empty(like.shape, dtype=like.dtype, device="meta")
        self.is_locked, self.writes = False, 0
        self.is_complete = start is not None
        """Up to date only while it is closed."""
        self._has_nan = like.is_floating_point() or like.is_complex()
        self._whole: Tensor | None = None
        self._part: Tensor | None = None

    @property
    def is_written(self) -> bool:
        return self.writes > 0

    def open(self) -> Tensor:
        if self._whole is None:
            self._whole = self._fetch()
        self._desk.use(self)
        return self._whole

    def note_write(self, replaces_all: bool) -> None:
        self.writes += 1
        self.is_complete |= replaces_all

    def after_operator(self) -> None:
        self._desk.tidy()

    def close(self) -> None:
        self._desk.remove(self)
        whole, self._whole = self._whole, None
        if whole is None or not self.is_written:
            return
        if self._has_nan:
            self.is_complete = not whole.isnan().any()
        comm = self._desk.comm
        mine = as_bytes(whole).split(self._counts())[comm.rank]
        # On the host, since the parameters may be going to rest there.
        self._part = mine.to("cpu", copy=comm.world_size > 1)

    def take(self) -> Tensor:
        """The whole tensor, of which the draft then keeps nothing. Every rank must call it."""
        whole = self.open()
        self._desk.remove(self)
        self._whole = None
        return whole

    def _fetch(self) -> Tensor:
        part, self._part = self._part, None
        if part is None and self._start:
            return self._start()
        if part is None:
            return torch.full_like(self.like, math.nan if self._has_nan else 0, device=self.device)
        whole = torch.empty_like(self.like, device=self.device)
        self._desk.comm.all_gather(as_bytes(whole), part.to(self.device), counts=self._counts())
        return whole

    def _counts(self) -> list[int]:
        ranks = self._desk.comm.world_size
        return [len(chunk(self.like.nbytes, ranks, rank)) for rank in range(ranks)]
