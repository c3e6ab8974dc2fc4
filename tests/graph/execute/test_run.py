"""`Run`'s other methods under graph strategies, and plans as files."""

import copy
import dataclasses
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise.layout import Shard
from tests import zoo
from tests.crew import on
from tests.graph.execute.tasks import task
from tests.graph.execute.test_staleness import on_two_ranks, rows, share, start
from tests.training.models import Net, squared_error
from tests.training.parity import Recipe, assert_parity

STRATEGIES = ["tp=2", "pp=2", "auto"]


def with_metric(model, batch):
    return sw.Loss(squared_error(model, batch), metrics={"size": batch[1].abs().mean()})


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_evaluate_predict_and_gathered(crew, strategy):
    def script(comm):
        run, model, plain = start(comm, strategy=strategy)
        batch, predict = rows(7), lambda model, batch: {"out": model(batch[0])}
        own = tuple(each[:5] if comm.rank == 0 else each[5:] for each in batch)
        expected = plain(batch[0]).detach()
        torch.testing.assert_close(run.predict(predict, own), {"out": expected})
        assert run.plan is None

        # Rank 0 has three batches, and rank 1 has one.
        batches = list(zip(*(each.split(2) for each in own), strict=True))
        torch.testing.assert_close(run.evaluate(with_metric, batches), F.mse_loss(expected, batch[1]))
        assert run.metrics == pytest.approx({"size": batch[1].abs().mean().item()})
        assert run.plan.is_solved
        assert model.training
        torch.testing.assert_close(run.predict(predict, own), {"out": expected})

        with pytest.raises(sw.UsageError, match=r"run\.gathered"):
            model(batch[0])
        with run.gathered(), torch.no_grad():
            torch.testing.assert_close(model(batch[0]), expected)
            torch.testing.assert_close(run.evaluate(squared_error, batches), F.mse_loss(expected, batch[1]))
            for each in (model, plain):
                each.blocks[2].up.weight.mul_(2)
        torch.testing.assert_close(run.backward(squared_error, own), squared_error(plain, batch).detach())
        torch.testing.assert_close(run.full_state_dict(), plain.state_dict())
        run.close()

    crew.run(script)


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", STRATEGIES[:2])
def test_sharding_does_not_leak(crew, strategy):
    def script(comm):
        run, model, plain = start(comm, strategy=strategy)
        early, plain_early, average = model.state_dict(), plain.state_dict(), copy.deepcopy(model)
        run.backward(squared_error, share(comm, rows()))
        squared_error(plain, rows()).backward()
        plain_average, norms = copy.deepcopy(plain), []
        for each, mean in ((model, average), (plain, plain_average)):
            norms.append([nn.utils.clip_grad_norm_(each.parameters(), 0.1, order) for order in (2, 1, "inf")])
            torch.optim.SGD(each.parameters(), lr=1).step()
            with torch.no_grad():
                each.head.weight.data[1] = 0
                each.stem.weight.T[:2].add_(torch.arange(7.0))
                each.stem.bias.data = torch.ones(7)
                torch._foreach_lerp_(list(mean.parameters()), list(each.parameters()), 0.5)
            norms[-1] += [
                sum(p.abs().sum() for p in each.parameters()).detach(),
                each.head.weight.max().detach(),
            ]
        torch.testing.assert_close(*norms)
        now = [(a.state_dict(), b.state_dict()) for a, b in ((model, plain), (average, plain_average))]
        for sharded, expected in [(early, plain_early), *now]:
            torch.testing.assert_close({k: v.full_tensor() for k, v in sharded.items()}, expected)
        model.load_state_dict(plain_average.state_dict())
        loss = run.backward(squared_error, share(comm, rows()))
        torch.testing.assert_close(loss, squared_error(plain_average, rows()).detach())
        with pytest.raises(sw.UsageError, match="full_state_dict"):
            torch.save(model.state_dict(), io.BytesIO())
        held = sum(parameter.to_local().numel() for parameter in model.parameters())
        run.close()
        return held / sum(parameter.numel() for parameter in plain.parameters())

    assert max(crew.run(script)) < 0.75


def test_optimizer_state_moves_with_the_parameters():
    def script(comm):
        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        squared_error(model, rows()).backward()
        optimizer.step()
        optimizer.zero_grad()
        run = sw.distribute(model, optimizer, "tp=2")
        before = optimizer.state[model.head.weight]["exp_avg"].full_tensor()
        run.backward(squared_error, share(comm, rows()))
        state = optimizer.state[model.head.weight]["exp_avg"]
        assert state.sharding == model.head.weight.sharding
        assert torch.equal(state.full_tensor(), before)

    on_two_ranks(script)


@on(["gloo"], [2])
def test_tensor_parallelism_splits_fused_heads_and_the_vocabulary(crew):
    def script(comm):
        with sw.distribute(zoo.gpt2().model, strategy="tp=2") as run:
            run.backward(zoo.own_loss, zoo.text(size=2))
            return run.plan

    plan = crew.run(script)[0]
    layouts = {name.removeprefix("transformer."): rest.compute[0] for name, rest in plan.parameters.items()}
    assert layouts["wte.weight"] == Shard(0)
    assert (layouts["h.1.attn.c_attn.weight"].dim, layouts["h.1.attn.c_attn.weight"].groups) == (1, 3)
    assert [layouts[f"h.1.{name}.weight"].dim for name in ("attn.c_proj", "mlp.c_fc", "mlp.c_proj")] == [
        0,
        1,
        0,
    ]
    assert any(
        line.startswith("native_layer_norm") and "S1" in line
        for line in plan.operators["transformer.h.1.ln_2 forward"]
    )
    assert any("P(max)" in line for line in plan.operators["forward"])


def dropped():
    return nn.Sequential(
        nn.Linear(5, 16), nn.Dropout(0.5), nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 3)
    )


@pytest.mark.slow
def test_dropout_is_the_same_on_any_mesh():
    state = dropped().state_dict()

    def script(comm, strategy, **options):
        model = dropped()
        model.load_state_dict(state)
        run = sw.distribute(model, strategy=strategy, seed=3, micro_batches=1, **options)
        own = tuple(each.tensor_split(comm.world_size)[comm.rank] for each in rows(8))
        losses = [run.backward(squared_error, own) for _ in range(2)]
        return losses, [parameter.grad.full_tensor() for parameter in model.parameters()]

    first = sw.spawn(lambda comm: script(comm, "tp=2"), 2, "threads")[0]
    assert first[0][0] != first[0][1]
    for ranks, strategy, options in [
        (3, "tp=3", {}),
        (4, "fsdp=2,tp=2", {"recompute": True}),
        (2, "pp=2", {}),
    ]:
        for result in sw.spawn(lambda comm, s=strategy, o=options: script(comm, s, **o), ranks, "threads"):
            torch.testing.assert_close(result, first)


def one_step(comm, strategy, build=Net, **options):
    run, _, plain = start(comm, build, strategy, **options)
    own = tuple(each.tensor_split(comm.world_size)[comm.rank] for each in rows())
    torch.testing.assert_close(run.backward(squared_error, own), squared_error(plain, rows()).detach())
    return run.plan


@pytest.mark.slow
def test_a_plan_is_cached_and_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    plan, other = on_two_ranks(lambda comm: one_step(comm, "tp=2"))
    assert plan == other
    (cached,) = (tmp_path / "plans").iterdir()
    marked = dataclasses.replace(plan, solver=dataclasses.replace(plan.solver, variables=1))
    marked.save(cached)
    assert on_two_ranks(lambda comm: one_step(comm, "tp=2")) == [marked] * 2
    cached.write_text("{")
    with pytest.warns(sw.ShardwiseWarning, match="solved again"):
        assert on_two_ranks(lambda comm: one_step(comm, "tp=2")) == [plan] * 2

    plan.save(path := tmp_path / "plan.json")
    assert on_two_ranks(lambda comm: one_step(comm, path)) == [plan] * 2
    assert not sw.spawn(lambda comm: one_step(comm, str(path)), 1, "threads")[0].is_solved
    with pytest.raises(sw.PlanError, match=r"for 2 ranks.*the job has 3"):
        sw.spawn(lambda comm: one_step(comm, path), 3, "threads")
    with pytest.raises(sw.PlanError, match=r"another model: this model lacks blocks\.2"):
        on_two_ranks(lambda comm: one_step(comm, path, lambda: Net(depth=2)))


def test_a_plan_from_the_planner_runs_with_another_loss():
    batch = rows(16)
    report = sw.planner.solve(
        Net(), lambda model, batch: model(batch[0]).sum(), batch, mesh="2", cluster="h100"
    )
    assert on_two_ranks(lambda comm: one_step(comm, report.plan)) == [report.plan] * 2


@pytest.mark.slow
def test_auto_keeps_within_memory_or_says_what_it_needs():
    def wide():
        return nn.Sequential(nn.Linear(5, 256), *(nn.Linear(256, 256) for _ in range(6)), nn.Linear(256, 3))

    whole = 4 * 4 * sum(parameter.numel() for parameter in wide().parameters())
    plan = on_two_ranks(lambda comm: one_step(comm, "auto", wide, memory=int(0.6 * whole)))[0]
    assert plan.predicted.peak_bytes <= 0.6 * whole

    def script(comm):
        with pytest.raises(sw.PlanError, match="smallest budget that would do"):
            one_step(comm, "auto", wide, memory="100KiB")

    on_two_ranks(script)


class Branching(Net):
    def body(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("strategy", "options", "error", "message"),
    [
        ("tp=2", {"sync": "low_bandwidth"}, sw.UsageError, "drop sync="),
        ("tp=2", {"schedule": "gpipe"}, sw.UsageError, "or an axis pp"),
        ("zero3", {"memory": "1GiB"}, sw.UsageError, "strategy='auto'"),
        ("pp=2", {"schedule": "2f2b"}, sw.UsageError, "Unknown schedule"),
        ("pp=2", {"cuts": ["blocks.9"]}, sw.PlanError, "no such module runs"),
        ("pp=2", {"cuts": ["blocks.1", "blocks.2"]}, sw.PlanError, "3 stages"),
        ("tp=2", {"build": Branching}, sw.CaptureError, "zero3"),
    ],
)
def test_mistakes_are_named_on_every_rank(strategy, options, error, message):
    def script(comm):
        with pytest.raises(error, match=message):
            one_step(comm, strategy, **options)

    on_two_ranks(script)


def test_a_label_out_of_range_is_named():
    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def script(comm):
        with (
            sw.distribute(nn.Linear(5, 4), strategy="tp=2") as run,
            pytest.raises(sw.DataError, match="labels"),
        ):
            run.backward(loss_fn, (torch.ones(2, 5), torch.tensor([1, 7])))

    on_two_ranks(script)


def test_rows_that_interact_are_kept_whole_with_a_warning():
    def build():
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    with pytest.warns(sw.ShardwiseWarning, match="not split into micro-batches"):
        assert on_two_ranks(lambda comm: one_step(comm, "pp=2", build))[0].micro_batches == 1


@on(["gloo"], [2])
def test_a_plan_of_format_1_runs(crew):
    path = Path(__file__).parents[2] / "plan" / "format-1.json"
    recipe = Recipe(task("gpt2", rows=8), batch_size=4, epochs=1)
    assert_parity(crew, recipe, path)
