"""`compile=True`, through Inductor."""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._torch.compiling import compiled_entry, count_graphs
from tests.crew import on
from tests.fused_loss.scripts import FUSED, Words, flat
from tests.training.models import LLAMA, Block, Net, llama, regression, squared_error
from tests.training.parity import Recipe, assert_parity, assert_traces, sgd, train

BOTH = {"compile": True, "fuse_loss": True}
pytestmark = pytest.mark.slow


def lengths(world):
    """Notes how many graphs have been compiled after each step."""
    model = Words()
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer, **BOTH)
    world.graphs = []
    for length in (8, 10, 12, 18, 14, 22):
        ids = torch.randint(53, (4, length), generator=torch.Generator().manual_seed(length))
        batch = run.split(ids) if world.strategy else ids
        world.train_on(batch, lambda model, ids: flat(model(ids), ids), model, optimizer, False)
        world.graphs.append(count_graphs())


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", pytest.param("tp=2", marks=pytest.mark.full)])
def test_blocks_and_lengths_share_their_graphs(crew, strategy):
    def counted(comm):
        torch.compiler.reset()
        worlds, before = [], count_graphs()
        trace = train(lambda world: worlds.append(world) or lengths(world), strategy, comm.rank)
        return trace, [each - before for each in worlds[0].graphs]

    traces, (graphs, _) = zip(*crew.run(counted), strict=True)
    assert_traces(traces, train(lengths))
    assert graphs[1] == graphs[-1] == 2 * graphs[0] > 0
    assert graphs[0] == 1 or strategy == "tp=2"


@on(["shm"], [2])
def test_a_lowered_program(crew):
    def graphs(_):
        return count_graphs()

    before = crew.run(graphs)[0]
    recipe = Recipe(FUSED["flat"], drop_last=True, epochs=1, options=BOTH | {"micro_batches": 2})
    assert_parity(crew, recipe, "pp=2")
    assert crew.run(graphs)[0] > before


@pytest.mark.full
@on(["gloo"], [2])
@pytest.mark.parametrize(
    ("strategy", "options"),
    [("ddp", {"batch": "local"}), ("zero3", {"recompute": True}), ("tp=2", {}), ("cp=2", {})],
    ids=str,
)
def test_a_transformer(crew, strategy, options):
    assert_parity(crew, Recipe(LLAMA, drop_last=True, options=BOTH | options), strategy)


@on(["threads"], [3])
def test_ranks_that_are_threads_run_uncompiled(crew):
    before = count_graphs()
    assert_parity(crew, Recipe(regression(Net, count=12), epochs=1, options={"compile": True}), "tp=3")
    assert count_graphs() == before


@on(["shm"], [2])
def test_a_closed_run_leaves_no_block_compiled(crew):
    def entries(comm):
        model = Net()
        with sw.distribute(model, None, "ddp", compile=True):
            during = [bool(compiled_entry(each)) for each in model.blocks]
        return during, [compiled_entry(each) for each in model.modules() if compiled_entry(each)]

    assert crew.run(entries)[0] == ([True] * 3, [])


@pytest.mark.full
@on(["shm"], [2])
def test_torchs_own_layers_are_compiled(crew):
    def build():
        layers = (nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True) for _ in range(3))
        return nn.Sequential(nn.Linear(5, 8), nn.Unflatten(1, (2, 4)), *layers, nn.Flatten(), nn.Linear(8, 3))

    before = crew.run(lambda _: count_graphs())[0]
    assert_parity(crew, Recipe(regression(build, count=12), options={"compile": True}), "zero3")
    assert crew.run(lambda _: count_graphs())[0] == before + 1


def traced(comm, script, strategy, backend="eager"):
    """The trace and the number of graphs, where only the graphs' guards matter."""
    torch.compiler.reset()
    before = count_graphs()
    with torch.compiler.set_stance(force_backend=backend):
        return train(script, strategy, comm.rank), count_graphs() - before


@on(["shm"], [2])
def test_like_blocks_keep_their_own_hooks(crew):
    def script(world):
        model = Net()
        model.blocks[1].up.register_forward_hook(lambda module, args, output: 3 * output)
        optimizer = sgd(model.parameters())
        world.distribute(model, optimizer, compile=True, batch="local")
        for _ in range(2):
            world.train_on((torch.ones(2, 5), torch.ones(2, 3)), squared_error, model, optimizer, False)
            model.blocks[2].register_forward_hook(lambda module, args, output: 2 * output)

    assert_traces([trace for trace, _ in crew.run(traced, script, "ddp")], train(script))


@on(["shm"], [2])
@pytest.mark.parametrize("options", [{}, {"batch": "local"}, {"recompute": True}], ids=str)
def test_blocks_that_fill_a_cache_share_their_graph(crew, options):
    def loss_fn(model, ids):
        output = model(ids, labels=ids, use_cache=True)
        return output.loss + sum(
            at * each.keys.square().mean() for at, each in enumerate(output.cache.layers)
        )

    def script(world):
        model, ids = llama(layers=3), torch.arange(3, 23).view(4, 5)
        optimizer = sgd(model.parameters())
        run = world.distribute(model, optimizer, compile=True, **options)
        is_global = world.strategy and "batch" not in options
        for _ in range(3):
            world.train_on(run.split(ids) if is_global else ids, loss_fn, model, optimizer, False)

    traces, graphs = zip(*crew.run(traced, script, "zero3"), strict=True)
    assert_traces(traces, train(script))
    assert graphs == (1, 1)


class Shifted(Block):
    def forward(self, x, shift):
        return super().forward(x) + shift


class Queries(nn.Module):
    """Its blocks are given a parameter, and what `begin` makes of that and the rows."""

    def __init__(self, begin):
        super().__init__()
        self.queries, self.begin = nn.Parameter(torch.randn(3, 5)), begin
        self.blocks = nn.ModuleList(Shifted(5) for _ in range(2))

    def forward(self, x):
        hidden = self.begin(self.queries, x)
        for block in self.blocks:
            hidden = block(hidden, shift=self.queries)
        return (x[:, None] * hidden).sum(-1) / 8


BEGINNINGS = {
    "no rows": lambda queries, x: queries,
    "alike rows": lambda queries, x: queries.expand(x.shape[0], 3, 5),
    "rows": lambda queries, x: queries + x[:, None],
}


@on(["shm"], [2])
@pytest.mark.parametrize("begin", BEGINNINGS.values(), ids=BEGINNINGS)
@pytest.mark.parametrize("plain_loop", [False, True])
def test_blocks_that_are_given_learned_queries(crew, begin, plain_loop):
    task = regression(lambda: Queries(begin), count=12)
    recipe = Recipe(task, epochs=1, plain_loop=plain_loop, options={"compile": True})
    traces, graphs = zip(*crew.run(traced, recipe, "zero3", "aot_eager"), strict=True)
    assert_traces(traces, train(recipe))
    assert min(graphs) > 0


@on(["shm"], [2])
def test_blocks_of_another_class_do_not_make_sizes_dynamic(crew):
    class Other(Block):
        pass

    def sizes(comm):
        torch.compiler.reset()
        model, seen = nn.Sequential(Block(), nn.Linear(7, 9), Other(9)), []

        def backend(graph, inputs):
            seen.append(any(isinstance(each, torch.SymInt) for each in inputs))
            return graph

        with (
            sw.distribute(model, None, "ddp", compile=True, batch="local"),
            torch.compiler.set_stance(force_backend=backend),
        ):
            model(torch.ones(2, 7)).sum().backward()
        return seen

    assert crew.run(sizes)[0] == [False, False]


@on(["shm"], [2])
def test_a_block_is_recomputed_by_the_graph_that_ran_it(crew):
    def graphs(comm):
        torch.compiler.reset()
        model, ran, numbers = Net(depth=2), [], itertools.count()

        def backend(graph, _):
            number = next(numbers)
            return lambda *inputs: ran.append(number) or graph(*inputs)

        with (
            sw.distribute(model, None, "ddp", compile=True, batch="local", recompute=True),
            torch.compiler.set_stance(force_backend=backend),
        ):
            (model(torch.ones(2, 5)).sum() + model(torch.ones(4, 5)).sum()).backward()
        return ran

    assert crew.run(graphs)[0] == [0, 0, 1, 1, 1, 1, 0, 0]


@pytest.mark.full
@on(["shm"], [2])
def test_generation_compiles_only_for_the_prompt(crew):
    def script(world):
        model, ids = llama().eval(), torch.arange(3, 23).view(4, 5)
        run, options = world.distribute(model, compile=True), {"max_new_tokens": 3, "pad_token_id": 0}
        tokens = run.generate(run.split(ids), **options) if world.strategy else model.generate(ids, **options)
        world.note("tensors", {"tokens": tokens})

    traces, graphs = zip(*crew.run(traced, script, "zero3"), strict=True)
    assert_traces(traces, train(script))
    assert graphs == (1, 1)


@on(["shm"], [2])
def test_an_embeddings_rows_in_16_bits_are_not_rounded_away(crew):
    def script(world):
        model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 2)).bfloat16()
        run, ids = world.distribute(model, sgd(model.parameters())), torch.zeros(2, 32, dtype=torch.int64)
        for step in range(32):
            with run.no_sync() if step < 31 else contextlib.nullcontext():
                run.backward(lambda m, ids: m(ids).float().sum(), run.split(ids) if world.strategy else ids)
        world.note("gradients", {"table": model[0].weight.grad})

    assert_parity(crew, script, "tp=2", tolerance=5e-2)


def test_a_slow_compilation_is_shown_and_outlasts_the_timeout(capfd):
    def job(comm):
        def slowly(graph, _):
            time.sleep(6 * (comm.rank == 0))
            return graph

        with sw.distribute(Net(), None, "ddp", compile=True, timeout=3) as run:
            torch.compile(lambda x: x + 1, backend=slowly)(torch.ones(2))
            return run.comm.exchange(comm.rank, "the test")

    assert sw.spawn(job, 2, "shm", timeout=60) == [[0, 1]] * 2
    assert "shardwise: Compiling part 1: 3 s so far." in capfd.readouterr().err


def test_without_a_compiler_there_is_a_clear_error():
    script = "import torch, shardwise as sw; sw.distribute(torch.nn.Linear(2, 2), compile=True)"
    environment = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert "UsageError: compile=True cannot work on rank 0, which has no C++ compiler" in done.stderr
