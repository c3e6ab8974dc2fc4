"""Collectives over several hosts: shared memory within each, and a network between their leaders.

A host's ranks pool their data at its first rank, so what crosses the network does not grow with the
number of ranks on a host.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.comm.calls import Counts
from shardwise.comm.transports.base import (
    SoloTransport,
    Transport,
    accumulator,
    divide,
    summing,
)
from shardwise.comm.transports.messages import DIRECT_RANKS
from shardwise.comm.transports.shm import ShmTransport
from shardwise.comm.world import CommGroup


class TieredTransport(Transport):
    overlaps = True

    def __init__(self, group: CommGroup, network: Callable[[CommGroup], Transport]) -> None:
        super().__init__(group)
        self._hosts = group.by_host()
        self._order = [rank for host in self._hosts for rank in host]
        self._here = next(host for host in self._hosts if self.rank in host)
        self._everyone = network(group)
        self._local = (ShmTransport if len(self._here) > 1 else SoloTransport)(group.subgroup(self._here))
        self._leaders = None
        if self.rank == self._here[0]:
            self._leaders = network(group.subgroup(host[0] for host in self._hosts))
        self._transports = [
            transport for transport in (self._everyone, self._local, self._leaders) if transport
        ]

    def handshake(self, digest: int, length: int, note: bytes) -> list[tuple[int, bytes]]:
        return self._everyone.handshake(digest, length, note)

    def begin(self, digest: int) -> None:
        self._everyone.begin(digest)

    def compare_notes(self, digest: int, note: bytes) -> list[bytes]:
        return self._everyone.compare_notes(digest, note)

    def all_reduce(self, output: Tensor, input: Tensor, op: str) -> None:
        total = self._pool(input, op)
        if self._leaders:
            self._leaders.all_reduce(total, total, summing(op))
            output.copy_(divide(total, self.size) if op == "avg" else total)
        self._local.broadcast(output, output, 0)

    def reduce_scatter(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
        if self._order != sorted(self._order):
            pieces = input.split_with_sizes(counts)
            input = torch.cat([pieces[rank] for rank in self._order])
        total, local_counts = self._pool(input, op), self._local_counts(counts)
        ours = total.new_empty(sum(local_counts) if self._leaders else 0)
        if self._leaders:
            self._leaders.reduce_scatter(ours, total, self._host_counts(counts), summing(op))
        if op == "avg":
            divide(ours, self.size)
        self._local.scatter(output, ours.to(output.dtype), local_counts, 0)

    def all_gather(self, output: Tensor, input: Tensor, counts: Counts) -> None:
        by_host = output if self._order == sorted(self._order) else torch.empty_like(output)
        host_counts = self._host_counts(counts)
        ours = by_host.split_with_sizes(host_counts)[self._hosts.index(self._here)]
        self._local.gather(ours if self._leaders else ours[:0], input, self._local_counts(counts), 0)
        if self._leaders:
            self._leaders.all_gather(by_host, ours, host_counts)
        self._local.broadcast(by_host, by_host, 0)
        if by_host is not output:
            pieces = output.split_with_sizes(counts)
            for rank, piece in zip(self._order, by_host.split([counts[r] for r in self._order]), strict=True):
                pieces[rank].copy_(piece)

    def gather(self, output: Tensor, input: Tensor, counts: Counts, root: int) -> None:
        gather = self._everyone.gather if self.size > DIRECT_RANKS else super().gather
        gather(output, input, counts, root)

    def scatter(self, output: Tensor, input: Tensor, counts: Counts, root: int) -> None:
        scatter = self._everyone.scatter if self.size > DIRECT_RANKS else super().scatter
        scatter(output, input, counts, root)

    def all_to_all(self, output: Tensor, input: Tensor, received: Counts, sent: Counts, longest: int) -> None:
        # Every piece has one reader, so pooling would save nothing: each takes the shortest way.
        away = [rank for rank in range(self.size) if rank not in self._here]
        arriving, leaving = output.split_with_sizes(received), input.split_with_sizes(sent)
        for transport, members, ranks in (
            (self._local, self._here, self._here),
            (self._everyone, range(self.size), away),
        ):
            served = set(ranks)
            due, given = (
                tuple(counts[m] if m in served else 0 for m in members) for counts in (received, sent)
            )
            arrived = output.new_empty(sum(due))
            transport.all_to_all(arrived, torch.cat([leaving[rank] for rank in ranks]), due, given, longest)
            for rank, piece in zip(ranks, arrived.split([received[rank] for rank in ranks]), strict=True):
                arriving[rank].copy_(piece)

    def send(self, data: Tensor, peer: int, tag: int) -> None:
        transport, peer = self._route(peer)
        transport.send(data, peer, tag)

    def recv(self, data: Tensor, peer: int, tag: int) -> None:
        transport, peer = self._route(peer)
        transport.recv(data, peer, tag)

    def alloc(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._local.alloc(numel, dtype)

    def linger(self) -> None:
        for transport in self._transports:
            transport.linger()

    def abort(self) -> None:
        for transport in self._transports:
            transport.abort()

    def close(self) -> None:
        for transport in self._transports:
            transport.close()

    def _pool(self, input: Tensor, op: str) -> Tensor:
        """On a leader, the reduction over its host."""
        # An average is a sum until the very end, and that must not overflow.
        if op == "avg" and input.dtype != torch.bfloat16:
            input = input.to(accumulator(input.dtype))
        total = input.new_empty(input.numel() if self._leaders else 0)
        self._local.reduce(total, input, 0, summing(op))
        return total

    def _route(self, peer: int) -> tuple[Transport, int]:
        return (self._local, self._here.index(peer)) if peer in self._here else (self._everyone, peer)

    def _local_counts(self, counts: Counts) -> Counts:
        return tuple(counts[rank] for rank in self._here)

    def _host_counts(self, counts: Counts) -> Counts:
        return tuple(sum(counts[rank] for rank in host) for host in self._hosts)
