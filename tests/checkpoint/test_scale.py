"""A save's work, traffic and manifest on thousands of ranks, counted on made-up ones."""

import json
import math
import threading
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from shardwise.checkpoint import planner, rank_tree, save
from shardwise.checkpoint.folder import History
from shardwise.checkpoint.host_buffer import HostBuffer
from shardwise.checkpoint.manifest import Manifest, read_manifest
from shardwise.checkpoint.plan import SavePlan
from shardwise.checkpoint.planner import holdings_of, make_plan, merge_holdings
from shardwise.checkpoint.safetensors import BLOCK
from shardwise.checkpoint.shard_file import ShardFile
from shardwise.checkpoint.tensors import LocalShards
from shardwise.comm.communicator import Communicator
from shardwise.layout import Box, Mesh, Replicate, Shard, local_boxes
from tests.checkpoint.legs import assert_same, on_threads, snapshot, trained

WIDTH, INNER = 16384, 53248
LLAMA_405B = {
    **{f"model.layers.{{}}.self_attn.{x}_proj.weight": (WIDTH, WIDTH) for x in "qo"},
    **{f"model.layers.{{}}.self_attn.{x}_proj.weight": (1024, WIDTH) for x in "kv"},
    **{f"model.layers.{{}}.mlp.{x}_proj.weight": (INNER, WIDTH) for x in ("gate", "up")},
    "model.layers.{}.mlp.down_proj.weight": (WIDTH, INNER),
    **{f"model.layers.{{}}.{x}_layernorm.weight": (WIDTH,) for x in ("input", "post_attention")},
    "model.embed_tokens.weight": (128256, WIDTH),
    "model.norm.weight": (WIDTH,),
    "lm_head.weight": (128256, WIDTH),
}


def shapes_with_adam(layers):
    shapes = {name.format(n): shape for n in range(layers) for name, shape in LLAMA_405B.items()}
    state = {
        f"optimizer/0/state/{name}/{key}": () if key == "step" else shape
        for name, shape in shapes.items()
        for key in ("step", "exp_avg", "exp_avg_sq")
    }
    return {f"model/{name}": shape for name, shape in shapes.items()} | state


def region_of(shape, rank, ranks, tp):
    """The last dimension in `tp` parts, and the first in as many as are left. A rank may have nothing."""
    start, size = [0] * len(shape), list(shape)
    for dim, parts, index in ((-1, tp, rank % tp), (0, ranks // tp, rank // tp)) if shape else ():
        step = -(-size[dim] // parts)
        start[dim], size[dim] = start[dim] + index * step, max(0, min(step, size[dim] - index * step))
    return [(tuple(start), tuple(size))] if all(size) else []


def holdings_of_all(shapes, ranks, tp):
    """What reaches rank 0. Merging it from every rank's names would take one process minutes."""
    distinct = list(dict.fromkeys(shapes.values()))
    groups = [{"rank": 0, "shape": list(shape), "holders": {}} for shape in distinct]
    for shape, group in zip(distinct, groups, strict=True):
        for rank in range(ranks):
            for start, size in region_of(shape, rank, ranks, tp):
                group["holders"].setdefault(f"[{list(start)}, {list(size)}]", []).append(rank)
    return {"tensors": {name: ["float32", distinct.index(s)] for name, s in shapes.items()}, "groups": groups}


def test_the_manifest_of_405_billion_parameters_on_16384_ranks_is_small(tmp_path):
    ranks, shapes = 16384, shapes_with_adam(126)
    assert sum(math.prod(shape) for shape in shapes.values()) > 3 * 405e9

    plan = make_plan(holdings_of_all(shapes, ranks, tp=8), spread=True)
    size = max(map(plan.nbytes_of, range(8)))
    shard = ShardFile(600_000 + size, 600_000, 500, bytes(4 * -(-(600_000 + size) // BLOCK)))
    Manifest([shard] * ranks, plan, {}).write(tmp_path)

    assert sum(map(len, plan.as_json()["layouts"])) <= 12  # Runs, for 52 million pieces.
    assert (tmp_path / "manifest.json").stat().st_size < 3 << 20
    loaded, rank = read_manifest(tmp_path).plan, 4097
    for name, shape in shapes.items():
        regions = region_of(shape, rank, ranks, 8)
        pieces = [(each.rank, (each.start, each.size)) for each in loaded.pieces(name, regions)]
        assert pieces == [(rank if shape else 0, region) for region in regions]
    assert loaded._offsets.cache_info().misses == 2  # It looked into the files of two ranks.


def merged(each_ranks):
    level = [holdings_of(rank, boxes) for rank, boxes in enumerate(each_ranks)]
    while len(level) > 1:
        level = [*map(merge_holdings, level[::2], level[1::2]), *level[len(level) // 2 * 2 :]]
    return level[0]


def test_what_a_planner_receives_grows_as_ranks_plus_tensors():
    def size(ranks, layers):
        shapes = shapes_with_adam(layers)
        holdings = merged(
            {name: ("float32", s, tuple(region_of(s, rank, ranks, 8))) for name, s in shapes.items()}
            for rank in range(ranks)
        )
        assert holdings == holdings_of_all(shapes, ranks, 8)
        return len(json.dumps(holdings))

    assert size(256, 3) - size(256, 1) == size(8, 3) - size(8, 1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 4), min_size=3, max_size=3),
    st.lists(st.tuples(*[st.sampled_from([Replicate(), Shard(0), Shard(1), Shard(2)])] * 2), min_size=1),
    st.sampled_from([Replicate(), Shard(1, 3), Shard(0, 1, 2)]),
    st.randoms(use_true_random=True),
)
def test_every_element_is_written_once_by_a_rank_that_holds_it(sizes, layouts, first, dice):
    mesh, shape = Mesh(("a", "b", "c"), tuple(sizes)), (10, 21, 3)
    places = dice.choice([range(mesh.size), dice.sample(range(mesh.size), mesh.size)])
    held = [
        {
            str(n): ("int16", shape, tuple(b[:2] for b in local_boxes(shape, (first, *rest), mesh, place)))
            for n, rest in enumerate(layouts)
        }
        for place in places
    ]

    plan = SavePlan.from_json(json.loads(json.dumps(make_plan(merged(held), spread=True).as_json())))

    plan.check(mesh.size, 1 << 30)
    written = defaultdict(set)
    for rank in range(mesh.size):
        offset = 0
        for name, region in plan.regions_of(rank):
            assert region in held[rank][name][2]
            assert region not in written[name]
            assert plan.pieces(name, [region]) == [(rank, offset, *region)]
            written[name].add(region)
            offset += 2 * math.prod(region[1])
    assert written == {name: {region for each in held for region in each[name][2]} for name in held[0]}


def test_shards_that_add_up_but_overlap_are_refused():
    boxes = [((0, 0), (2, 4)), ((0, 0), (4, 2))]
    with pytest.raises(sw.CheckpointError, match="shards of x overlap"):
        make_plan(merged({"x": ("int8", (4, 4), (box,))} for box in boxes), spread=True)


@pytest.mark.parametrize("ranks", [1, 2, 7, 16])
def test_rank_0_decides_from_all_ranks_and_all_learn_of_a_failure(ranks):
    def script(comm):
        def offer():
            return [comm.rank, "x" * (70_000 if comm.rank % 2 else 0)]

        decision = rank_tree.decide_on_rank_0(comm, "test", offer, list.__add__, lambda merged: merged[::2])
        with pytest.raises(sw.CheckpointError, match="ZeroDivisionError") as caught:
            rank_tree.decide_on_rank_0(comm, "test", lambda: 1 / (comm.rank not in (ranks // 2, ranks - 1)))
        return decision, str(caught.value).partition("Seen by ")[2]

    seen = {1: "", 2: "rank 1.)"}.get(ranks, f"ranks {ranks // 2} and {ranks - 1}.)")
    assert on_threads(ranks, script) == [(list(range(ranks)), seen)] * ranks


def test_a_rank_receives_as_much_in_a_save_on_16_ranks_as_on_4(tmp_path, monkeypatch):
    """The last rank is a leaf of the tree, as half of all ranks are."""
    received, peers = Counter(), defaultdict(set)
    receive, exchange = rank_tree._receive, Communicator.exchange
    saving = threading.local()

    def counted_receive(comm, peer):
        received[comm.world_size, comm.rank] += len(text := receive(comm, peer))
        peers[comm.world_size, comm.rank].add(peer)
        return text

    def counted_exchange(comm, value, *label):
        if getattr(saving, "now", False):
            assert len(json.dumps(value)) < 200
        return exchange(comm, value, *label)

    def script(comm):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
        optimizer = torch.optim.AdamW(model.parameters())
        with sw.distribute(model, optimizer, "zero3") as run:
            run.backward(lambda model, x: model(x).sum(), torch.ones(1, 16))
            optimizer.step()
            saving.now = True
            run.save(tmp_path / str(comm.world_size), {"own": [comm.rank, torch.full((3,), comm.rank)]})
            saving.now = False

    monkeypatch.setattr(rank_tree, "_receive", counted_receive)
    monkeypatch.setattr(Communicator, "exchange", counted_exchange)
    for ranks in (4, 16):
        on_threads(ranks, script)

    assert received[16, 15] <= 1.02 * received[4, 3]
    assert max(map(len, peers.values())) == 4
    few, many = (next(tmp_path.glob(f"{ranks}/*/manifest.json")).stat().st_size for ranks in (4, 16))
    assert many - few <= 12 * 32  # Only a line for each rank's file.


@pytest.fixture
def plans(monkeypatch):
    """The name of the thread on which each plan was made."""
    threads = []

    def noted(*given, **options):
        threads.append(threading.current_thread().name)
        return make_plan(*given, **options)

    monkeypatch.setattr(planner, "make_plan", noted)
    return threads


def test_a_plan_is_made_once_off_the_training_thread_and_again_for_new_tensors(tmp_path, plans):
    def script(comm):
        with trained() as parts:
            run, counts, expected = parts[0], [], snapshot(*parts)
            for step, state in enumerate([{}, {}, {}, {"new": torch.ones(2)}]):
                own = {"own": torch.ones(step + comm.rank)}  # It is no part of the plan.
                run.save(tmp_path, state | own, background=step != 1)
                assert_same(run.load(tmp_path), state | own)
                assert_same(snapshot(*parts), expected)
                counts.append(len(plans))
            return counts

    assert on_threads(3, script)[0] == [1, 1, 1, 2]
    assert plans == ["shardwise-save"] * 2


def test_a_change_on_one_rank_makes_a_new_plan(tmp_path, plans):
    def script(comm):
        kept = {"planner": planner.SavePlanner(), "history": History()}
        for extra in (False, True):
            tensors = {"x": LocalShards((2,), torch.ones(1), [Box((comm.rank,), (1,), (0,))])}
            if extra and comm.rank:
                tensors["y"] = LocalShards.whole(torch.ones(1))
            save.Save(comm, tmp_path, tensors, {}, keep=1, **kept).write(comm)

    on_threads(2, script)

    assert len(plans) == 2
    assert read_manifest(tmp_path / "save-000002").metas.keys() == {"x", "y"}


def test_replicas_plan_before_they_copy_so_that_each_copies_its_share(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "SPARE_BYTES", 0)
    tensors = {str(n): LocalShards.whole(torch.ones(1024)) for n in range(8)}

    def script(comm):
        planned, buffer = save.Save(comm, tmp_path, tensors, {}, keep=1), HostBuffer()
        planned.copy_to(buffer)
        planned.write(comm)
        return sum(map(len, buffer.blocks))

    assert on_threads(4, script) == [2 * 4096] * 4
