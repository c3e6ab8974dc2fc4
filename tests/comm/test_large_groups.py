"""Collectives of a group too large to trade pieces directly, against plain torch. Ranks are threads."""

from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise.comm.transports.messages import DIRECT_RANKS, ThreadTransport
from tests.comm.conformance import DTYPES, OPS, reduced, same

CHUNK_BYTES = 2048
SIZES = [DIRECT_RANKS + 1, *(pytest.param(size, marks=pytest.mark.slow) for size in (23, 32, 37))]


def bruck_peers(rank, size):
    distances = [1 << step for step in range((size - 1).bit_length())]
    return {(rank + sign * distance) % size for distance in distances for sign in (1, -1)}


@pytest.fixture
def run(monkeypatch):
    """Runs `task(comm)` with small chunks, and checks each rank's peers and staging memory."""
    monkeypatch.setattr(ThreadTransport, "chunk_bytes", CHUNK_BYTES)

    def run(task, size=DIRECT_RANKS + 1):
        def checked(comm):
            result = task(comm)
            comm.barrier()
            peers = {target for source, target, _ in comm._host._queues.copy() if source == comm.rank}
            assert peers <= bruck_peers(comm.rank, size)
            assert comm._host._pool.nbytes <= 2 * (CHUNK_BYTES + 8 * size)
            return result

        return sw.spawn(checked, size, "threads", timeout=120)

    return run


def whole_numbers(*shape):
    return torch.randint(-99, 100, shape, generator=torch.Generator().manual_seed(0)).float()


def move_and_reduce(comm, counts, root):
    """Every collective that has pieces, both in place and not."""
    rank, size, base = comm.rank, comm.world_size, whole_numbers(sum(counts), 2)
    mine, roots, total = base * (rank + 1), base * (root + 1), base * sum(range(size + 1))
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    whole, piece = mine.clone(), torch.zeros(counts[rank], 2)
    comm.reduce_scatter(piece, whole, counts=counts)
    same(piece, total[own])
    same(whole, mine)
    comm.all_gather(whole, piece, counts=counts)
    same(whole, total)
    comm.reduce_scatter(whole[own], whole.copy_(mine), counts=counts)
    comm.all_gather(whole, whole[own], counts=counts)
    same(whole, total)
    comm.all_reduce(whole.copy_(mine))
    same(whole, total)
    comm.reduce(whole.copy_(mine), root)
    same(whole, total if rank == root else mine)
    comm.scatter(piece, roots if rank == root else None, root, counts=counts)
    same(piece, roots[own])
    comm.gather(whole.zero_(), whole[own].copy_(piece), root, counts=counts)
    same(whole if rank == root else whole[own], roots if rank == root else piece)


@pytest.mark.parametrize("size", SIZES)
def test_uneven_pieces(run, size):
    run(lambda comm: move_and_reduce(comm, [[3, 0, 0, 70, 1][rank % 5] for rank in range(size)], 6), size)


@pytest.mark.parametrize(
    ("counts", "root"),
    [([20] * 18, 0), ([0] * 18, 3), ([0] * 17 + [300], 17), ([0] * 4 + [1] + [0] * 13, 9)],
    ids=["even", "empty", "one long", "one row"],
)
def test_other_pieces(run, counts, root):
    run(lambda comm: move_and_reduce(comm, counts, root), len(counts))


@pytest.mark.slow
def test_every_type_and_operator(run):
    def task(comm):
        for dtype in DTYPES:
            for op in OPS if dtype != torch.bool else ["sum", "prod", "min", "max"]:
                parts = (torch.rand(19, 40, generator=torch.Generator().manual_seed(0)) < 0.2) + 1.0
                parts[:, 0], parts[7, 1] = 0, 0
                parts[:, 2:] = parts[:, 2:].where(parts.prod(0)[2:] < 128, 1)
                parts = parts.to(dtype)
                comm.all_reduce(tensor := parts[comm.rank].clone(), op)
                same(tensor, reduced(list(parts), op))
        comm.all_reduce(tensor := torch.tensor([comm.rank * (1 + 2j)]), "avg")
        torch.testing.assert_close(tensor, torch.tensor([9 + 18j]))

    run(task, 19)


def test_partial_results_neither_round_nor_overflow(run):
    def task(comm):
        for dtype, value in ((torch.float16, 60000), (torch.int8, -120), (torch.uint8, 250)):
            comm.all_reduce(tensor := torch.tensor(value, dtype=dtype), "avg")
            assert tensor.item() == value
        parts = whole_numbers(comm.world_size, 200)
        comm.all_reduce(tensor := parts[comm.rank].bfloat16())
        same(tensor, parts.sum(0).bfloat16())

    run(task)


def test_sums_have_the_same_bits_everywhere_and_every_time(run):
    parts = torch.randn(DIRECT_RANKS + 1, 700, generator=torch.Generator().manual_seed(0))

    def task(comm):
        first, second = parts[comm.rank].clone(), parts[comm.rank].clone()
        comm.all_reduce(first)
        comm.all_reduce(second, async_op=True).wait()
        return torch.stack([first, second])

    sums = torch.cat(run(task))
    same(sums, sums[0].expand_as(sums))
    torch.testing.assert_close(sums[0], parts.sum(0))


def test_a_small_group_sums_in_rank_order():
    parts = torch.randn(DIRECT_RANKS, 1000, generator=torch.Generator().manual_seed(0))

    def task(comm):
        comm.all_reduce(tensor := parts[comm.rank].clone())
        same(tensor, sum(parts))

    sw.spawn(task, DIRECT_RANKS, "threads", timeout=120)


@pytest.mark.parametrize("size", [2, 3, 6, 7])
def test_a_small_call_takes_no_messages_but_those_of_its_vote(size):
    parts, counts = torch.randn(size, 3 * size, generator=torch.Generator().manual_seed(0)), [3] * size
    counts[:2] = 1, 5

    def task(comm):
        whole, piece = parts[comm.rank].clone(), torch.empty(counts[comm.rank])
        with mock.patch.object(comm._host, "post", wraps=comm._host.post) as post:
            comm.reduce_scatter(piece, whole, counts=counts)
            comm.all_reduce(whole)
            same(whole, sum(parts))
            comm.all_gather(whole.zero_(), piece, counts=counts)
            same(whole, sum(parts))
        return post.call_count

    assert sw.spawn(task, size, "threads", timeout=60) == [3 * (size - 1).bit_length()] * size


@pytest.mark.parametrize(("op", "expected"), [("sum", torch.sum), ("avg", torch.mean), ("max", torch.amax)])
def test_the_vote_of_a_pair_carries_half_of_a_longer_all_reduce(op, expected):
    parts = torch.randn(2, 300_001, generator=torch.Generator().manual_seed(0))

    def task(comm):
        with mock.patch.object(comm._host, "post", wraps=comm._host.post) as post:
            comm.all_reduce(whole := parts[comm.rank].clone(), op=op)
        same(whole, expected(parts, 0))
        with pytest.raises(sw.CollectiveMismatch):
            comm.all_reduce((whole := parts[comm.rank].clone())[comm.rank :], op=op)
        assert torch.equal(whole, parts[comm.rank])
        return post.call_count

    assert sw.spawn(task, 2, "threads", timeout=60) == [2, 2]
