import pytest
import torch

import shardwise as sw
from shardwise.errors import PlanError
from shardwise.graph.pipeline_schedules import Schedule
from shardwise.planner.workload import Workload
from tests.planner.cases import Block, Layers, blocks, mean_square, peak, seconds, solve
from tests.zoo import ZOO


def piped(schedule=None, **request):
    return solve(blocks(depth=8), "pp=4", schedule=schedule, **request)


def test_the_bubble_is_priced_for_each_schedule():
    outcomes = {schedule: piped(schedule, micro_batches=8) for schedule in Schedule}
    gpipe, plain, interleaved, zero_bubble = outcomes.values()
    assert plain.plan.cuts == ("layers.2", "layers.4", "layers.6")
    assert len(interleaved.plan.cuts) == 7
    assert gpipe.plan.predicted.seconds["bubble"] / seconds(gpipe) == pytest.approx(3 / 11, abs=0.04)
    assert max(seconds(interleaved), seconds(zero_bubble)) < seconds(plain)
    assert peak(plain) < peak(gpipe)
    chosen = piped(micro_batches=8)
    assert seconds(chosen) == min(map(seconds, outcomes.values()))
    assert chosen.plan.solver.lower_bound <= seconds(chosen)


def test_the_number_of_micro_batches_is_the_best_that_doubling_finds():
    each = [seconds(piped(Schedule.ONE_F_ONE_B, micro_batches=count)) for count in (4, 8, 16, 32, 64)]
    assert seconds(piped(Schedule.ONE_F_ONE_B)) == min(each)


@pytest.mark.parametrize("layers", [(1,), (1, 2, 6)])
def test_given_cuts_are_kept(layers):
    cuts = tuple(f"layers.{layer}" for layer in layers)
    plan = solve(blocks(depth=8), "pp=2,x=2", cuts=cuts, recompute=True, presets=True).plan
    assert plan.cuts == cuts
    assert (plan.schedule == "interleaved") == (len(cuts) == 3)
    assert len(plan.recompute) == 8
    assert [plan.parameters[f"layers.{i}.up.weight"].holders for i in (0, 1, 7)] == [(0,), (1,), (1,)]


@pytest.mark.parametrize(
    ("cuts", "message"),
    [(("layers.1", "layers.2"), "Name 1 modules"), (("head",), "no such module"), ((), "Name 1 modules")],
)
def test_bad_cuts_are_refused(cuts, message):
    with pytest.raises(PlanError, match=message):
        solve(blocks(depth=8), "pp=2", cuts=cuts)


@pytest.mark.parametrize(
    ("loss_fn", "adds_up"),
    [
        (mean_square, True),
        (lambda model, x: model(x).square().sum(0).mean(), True),
        (lambda model, x: mean_square(model, x) / len(x), True),
        (lambda model, x: (2 * mean_square(model, x) + 1).double() / 3 - model(x).mean(0).mean(), True),
        (lambda model, x: torch.nn.functional.mse_loss(mean_square(model, x), x.new_ones(())), False),
        (lambda model, x: (mean_square(model, x).sqrt() * x.new_ones(3)).mean(), False),
        (lambda model, x: sw.Loss(model(x).sum() / (x > 0).sum().clamp(min=1), (x > 0).sum()), True),
        (lambda model, x: sw.Loss(mean_square(model, x).sqrt(), len(x)), False),
    ],
    ids=[
        *("a mean", "a sum over rows", "their number", "scaled means", "a loss on a mean", "a root inside"),
        *("a sum over its weight", "a root with a weight"),
    ],
)
def test_a_batch_is_split_only_if_its_parts_add_up(loss_fn, adds_up):
    with torch.device("meta"):
        model, batch = Layers(Block(256, 256) for _ in range(2)), torch.empty(8, 1 << 16, 256)
    plan = sw.planner.solve(model, loss_fn, batch, mesh="pp=2", cluster="h100").plan
    assert (plan.micro_batches > 1) == adds_up


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "vit"])
def test_the_parts_of_a_transformers_batch_add_up(name):
    case = ZOO[name]()
    workload = Workload.of(case.model, case.loss_fn, case.batch(4), device="cuda")
    assert workload.divisible
