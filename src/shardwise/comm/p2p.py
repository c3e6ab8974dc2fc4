"""Point-to-point messages. Those with one tag arrive in order; tags do not hold each other up."""

import json
import math
from collections.abc import Callable

import torch

from shardwise._utils.wording import user_line
from shardwise.comm import calls
from shardwise.comm.async_work import Queued, WorkerThread
from shardwise.comm.group import Group
from shardwise.comm.staging import Staged, as_bytes, to_bytes, to_tensor
from shardwise.comm.tickets import Ticket, serving
from shardwise.comm.transports.base import Engine
from shardwise.errors import CollectiveMismatch

_Lanes = dict[tuple[int, int], WorkerThread]
"""By peer and tag."""

_ENVELOPE_BYTES = 1024
# A blocking send up to this size is copied and returns at once, so two ranks may both send first.
_BUFFERED_BYTES = 1 << 16


class Mailbox:
    def __init__(self, group: Group, engine: Engine) -> None:
        self._group = group
        self._engine = engine
        self.outgoing: _Lanes = {}
        self.incoming: _Lanes = {}

    def send(self, tensor: torch.Tensor, peer: int, tag: int, async_op: bool) -> Queued | None:
        group, form = self._group, calls.describe(tensor.dtype, tensor.shape)
        payload = as_bytes(Staged(tensor, read=True, on_host=True).flat)
        ticket = group.issue(f"send({form}, dst={peer}, tag={tag})", f"/{group.rank}>{peer}#{tag}", peer)
        ticket.line = user_line()
        envelope = json.dumps([form, len(payload), str(ticket)]).encode().ljust(_ENVELOPE_BYTES)
        buffered = not async_op and len(payload) <= _BUFFERED_BYTES
        if buffered:
            payload = payload.clone()

        def task() -> None:
            self._engine.send(to_tensor(envelope), peer, tag)
            if len(payload):
                self._engine.send(payload, peer, tag)

        handle = self._run(self.outgoing, (peer, tag), ticket, task, async_op or buffered)
        return handle if async_op else None

    def recv(self, tensor: torch.Tensor, peer: int, tag: int, async_op: bool) -> Queued | None:
        group, form = self._group, calls.describe(tensor.dtype, tensor.shape)
        staged = Staged(tensor, read=False, on_host=True)
        ticket = group.issue(f"recv({form}, src={peer}, tag={tag})", f"/{peer}>{group.rank}#{tag}", peer)

        def task() -> None:
            envelope = torch.empty(_ENVELOPE_BYTES, dtype=torch.uint8)
            self._engine.recv(envelope, peer, tag)
            sent_form, size, sent = json.loads(to_bytes(envelope))
            # A message that does not fit is still taken, so that the next one is found.
            payload = as_bytes(staged.flat) if sent_form == form else torch.empty(size, dtype=torch.uint8)
            if size:
                self._engine.recv(payload, peer, tag)
            if sent_form != form:
                ticket.line = ticket.line or user_line()
                raise CollectiveMismatch(
                    f"rank {group.ranks[peer]} called {sent}, but rank {group.world.rank} called {ticket}. "
                    "Give both tensors the same dtype and shape."
                )
            staged.write_back()

        return self._run(self.incoming, (peer, tag), ticket, task, async_op)

    def _run(
        self, lanes: _Lanes, key: tuple[int, int], ticket: Ticket, task: Callable[[], None], later: bool
    ) -> Queued | None:
        for idle in [
            other for other, lane in lanes.items() if other != key and not (lane.last or lane.failed)
        ]:
            del lanes[idle]
        if not later and not (key in lanes and lanes[key].last):
            serving.ticket = ticket
            try:
                task()
            except CollectiveMismatch:
                raise
            except BaseException as error:
                self._group.break_off(ticket, error)
                raise
            return None
        if key not in lanes:
            lanes[key] = WorkerThread(self._group.watchdog, idle_seconds=0.01)
        ticket.needed_since = math.inf
        handle = lanes[key].submit(ticket, task)
        if not later:
            handle.wait()
        return handle if later else None
