"""The choice of groups, and its summary."""

import random

import pytest

import shardwise as sw
from shardwise.sync import Compress, Exact, LocalSGD
from shardwise.sync.analysis import MeasuredLink, ParamCost, SyncGroup, analyse, check_cover
from shardwise.sync.local_sgd import StepCounter

MIB = 1 << 20


def blocks(sizes, saving=1):
    return [[ParamCost(f"p{i}", size // 4, size, size // saving, size)] for i, size in enumerate(sizes)]


def sizes_in_mib(*arguments):
    return [group.nbytes / MIB for group in analyse(*arguments).groups]


def test_groups_grow_with_latency_bandwidth_and_compression():
    model = blocks([MIB] * 12)
    assert sizes_in_mib(Exact(), MeasuredLink(1e-4, 1e7), model) == [1] * 12
    assert sizes_in_mib(Exact(), MeasuredLink(4e-2, 1e7), model) == [4] * 3
    assert sizes_in_mib(Exact(), MeasuredLink(1e-4, 4e9), model) == [4] * 3
    assert sizes_in_mib(Exact(), MeasuredLink(1e-2, 1e7), blocks([MIB] * 12, saving=4)) == [4] * 3


def test_groups_stop_growing_unless_the_user_insists():
    model, link = blocks([8 * MIB] * 12), MeasuredLink(1, 1e10)
    assert sizes_in_mib(Exact(), link, model) == [32] * 3
    assert sizes_in_mib(Exact(min_group_bytes=40 * MIB), link, model) == [56, 40]


@pytest.mark.parametrize("seed", range(20))
def test_groups_cover_everything_in_order_and_respect_the_minimum(seed):
    draw = random.Random(seed)
    model = blocks([4 * draw.randrange(1 << draw.randrange(24)) for _ in range(draw.randint(1, 40))])
    least, link = draw.randrange(1 << draw.randrange(28)), MeasuredLink(10 ** draw.uniform(-6, -1), 1e8)
    groups = analyse(Exact(min_group_bytes=least), link, model).groups
    assert [[entry] for group in groups for entry in group.entries] == model
    assert len(groups) == 1 or min(group.nbytes for group in groups) >= least


@pytest.mark.parametrize("held", [[("a", 4)], [("a", 4), ("b", 2), ("b", 2)], [("a", 4), ("b", 1)]])
def test_a_gap_or_an_overlap_is_caught(held):
    with pytest.raises(sw.PlanError, match="do not cover b once"):
        check_cover([SyncGroup((ParamCost(name, numel, 0, 0, 0),)) for name, numel in held], {"a": 4, "b": 2})


def test_summary():
    policy = LocalSGD(8, compress=Compress("int8"))
    assert str(analyse(policy, MeasuredLink(2e-2, 1e7), blocks([4 * MIB] * 3, saving=4))).splitlines() == [
        "LocalSGD(every=8, compress=Compress(method='int8')) on a link of 80 Mbit/s and 20.00 ms",
        "group  tensors   elements   size   sent  parameters",
        "    0        1  1,048,576  4 MiB  1 MiB  p0",
        "    1        2  2,097,152  8 MiB  2 MiB  p1 .. p2",
        "Bytes per step: 393,216 from each rank, 32.0x fewer than exact gradients",
    ]


@pytest.mark.parametrize(
    ("turns", "steps"), [("ab ab", 2), ("a b a b", 2), ("a a a", 3), ("a a a b a a a b", 6), ("b a a b", 2)]
)
def test_clock(turns, steps):
    clock = StepCounter("ab", lambda: None)
    for names in map(set, turns.split()):
        clock.before(names)
        clock.after(names, frozen=set())
    assert clock.steps == steps
