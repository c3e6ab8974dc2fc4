"""What a step writes, to its batch or to the script's variables, takes effect as in one process."""

import collections
import dataclasses
import functools
import io
import itertools
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from tests.crew import on
from tests.global_batch.test_training import on_threads
from tests.training.models import Net, rows, squared_error
from tests.training.parity import assert_parity, sgd, whole


def new_batch():
    return torch.arange(30.0).sin().view(6, 5), torch.arange(18.0).cos().view(6, 3)


def split(world, run, batch):
    return run.split(batch) if world.strategy else batch


# --- Writes to the batch ---


def with_one_tensor_in_two_fields(world):
    model = Net()
    run = world.distribute(model, optimizer := sgd(model.parameters()), micro_batches=2)
    x = torch.arange(30.0).sin().view(6, 5)
    batch = run.split((x, x)) if world.strategy else (x, x)
    world.note("losses", run.backward(lambda m, b: (b[0].mul_(2), m(b[1]).square().mean())[1], batch))
    world.step(optimizer)


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
def test_one_tensor_in_two_fields_stays_one(crew, strategy):
    assert_parity(crew, with_one_tensor_in_two_fields, strategy)


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"strategy": "tp=2"}], ids=str)
def test_a_write_to_a_copy_of_a_field_that_overlaps_another_is_refused(options):
    def doubling(model, batch):
        batch[0][:, 1].mul_(2)
        return model(batch[0]).mean() * batch[1].mean()

    def script(comm):
        table, model = torch.arange(36.0).sin().view(6, 6), Net()
        with sw.distribute(model, **options) as run:
            run.backward(doubling, run.split((table[:, :5], table[:, 5])))
            arrays = (table.numpy()[:, :5], table.numpy()[:, 1:])
            with pytest.raises(sw.UsageError, match="shares memory"):
                run.backward(doubling, run.split(tuple(map(torch.from_numpy, arrays))))
            with pytest.raises(
                sw.UsageError, match=r"writes to batch\[0\], which shares memory with batch\[1\]"
            ):
                run.backward(doubling, run.split((table[:, :5], table[:, 1:])))

    on_threads(script)


def with_a_state_in_the_batch(world, micro_batches):
    model = Net()
    run = world.distribute(model, optimizer := sgd(model.parameters()), micro_batches=micro_batches)
    batch = torch.arange(30.0).sin().view(6, 5), torch.arange(18.0).cos().view(6, 3)
    batch = run.split(batch) if world.strategy else batch

    def loss_fn(model, batch):
        batch[1].mul_(0.5).clamp_(min=-0.1)
        return squared_error(model, batch)

    for _ in range(3):
        world.train_on(batch, loss_fn, model, optimizer, plain_loop=False)
        world.note("tensors", {"targets": batch[1]})


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize(("strategy", "micro_batches"), [("zero3", 2), ("tp=2", None), ("pp=2", 3)])
def test_a_write_to_the_batch_lasts(crew, strategy, micro_batches):
    assert_parity(crew, functools.partial(with_a_state_in_the_batch, micro_batches=micro_batches), strategy)


def with_a_gradient_of_the_batch(world):
    run, kept = world.distribute(model := Net()), []
    model.stem.register_forward_hook(lambda *given: (kept.append(given[-1][:, 0]), given[-1].relu_())[1])
    batch = torch.arange(30.0).sin().view(6, 5), torch.ones(6, 3)
    batch = run.split(batch) if world.strategy else batch
    run.backward(lambda model, batch: squared_error(model, (batch[0].requires_grad_(), batch[1])), batch)
    world.note("tensors", {"gradient": batch[0].grad, "kept": kept[-1]})


@pytest.mark.slow
@on(["shm"], [2])
def test_a_step_may_ask_for_the_gradient_of_its_batch_and_keep_a_view_of_what_it_overwrites(crew):
    assert_parity(crew, with_a_gradient_of_the_batch, "tp=2")


def asking_for_the_gradient(world):
    run = world.distribute(Net(), micro_batches=3)
    x, y, scale = split(world, run, (*new_batch(), torch.ones(3)))
    shift = torch.zeros(5, requires_grad=True)

    def loss_fn(model, batch):
        x, y, scale = (each.requires_grad_() for each in batch)
        return model(x).square().mean() + x.square().mean() + y.sin().mean() + scale.square().sum()

    for _ in range(2):
        run.backward(loss_fn, (x, y, scale))
        run.backward(
            lambda model, b: squared_error(model, (b[0] + shift, b[1])), split(world, run, new_batch())
        )
        world.note("tensors", {"x": x.grad, "y": y.grad, "scale": scale.grad, "shift": shift.grad})


@pytest.mark.slow
@on(["shm"], [2])
def test_micro_batches_may_ask_for_the_gradient_of_the_batch(crew):
    assert_parity(crew, asking_for_the_gradient, "zero3")


def reshaping_the_batch(world):
    run = world.distribute(Net(), micro_batches=2)
    batch = torch.arange(30.0).sin().view(6, 5), torch.arange(6.0)
    batch = run.split(batch) if world.strategy else batch
    world.note(
        "losses", run.backward(lambda model, b: (model(b[0]) * b[1].unsqueeze_(1).mul_(2)).mean(), batch)
    )
    world.note("tensors", {"weights": batch[1]})


@pytest.mark.slow
@on(["shm"], [2])
def test_micro_batches_may_reshape_the_batch_in_place(crew):
    assert_parity(crew, reshaping_the_batch, "zero3")


def test_micro_batches_refuse_a_write_to_one_of_two_overlapping_views():
    def script(comm):
        with sw.distribute(Net(), micro_batches=2) as run:
            table = run.split(torch.ones(6, 6))
            with pytest.raises(sw.UsageError, match="shares memory"):
                run.backward(lambda model, b: model(b[0].mul_(2) + b[1]).mean(), (table[:, :5], table[:, 1:]))

    on_threads(script)


def test_a_graph_refuses_writes_that_it_could_not_follow():
    def script(comm):
        array = np.ones(1 << 19, np.float32)
        outside = torch.from_numpy(array)

        def refilling(model, batch):
            loss = model(batch[0] * outside[:5]).mean()
            array[:] += 1
            return loss

        with sw.distribute(Net(), strategy="tp=2") as run:
            table = run.split(torch.ones(6, 6))
            with pytest.raises(sw.UsageError, match=r"batch\[0\], which shares memory with batch\[1\]"):
                run.backward(lambda model, b: model(b[0].mul_(2) + b[1]).mean(), (table[:, :5], table[:, 1:]))
            with pytest.raises(sw.CaptureError, match="the array behind the tensor"):
                run.backward(refilling, (table[:, :5],))

    on_threads(script)


def test_a_write_to_a_whole_field_shows_in_one_that_overlaps_it():
    def script(comm):
        with sw.distribute(Net()) as run:
            table = torch.ones(6, 5)
            x, first = run.split((table, table[0]))
            first.mul_(3)
            return x.sum().item()

    assert on_threads(script) == [40, 40]


def with_overlapping_fields(world):
    run, table = world.distribute(Net()), torch.arange(36.0).sin().view(6, 6)
    arrays = (table.numpy().copy(),) * 2
    for x, y in (
        split(world, run, (table[:, :5], table[:, 1:])),
        split(world, run, tuple(torch.from_numpy(each[:, at : at + 5]) for at, each in enumerate(arrays))),
    ):
        x[:, 1].mul_(2)
        y[2:].add_(x.mean())
        world.note("tensors", {"x": x, "y": y, "table": table, "array": torch.from_numpy(arrays[0])})


def with_a_table(world, **options):
    """The step writes to a part of it, and the script to the whole."""
    run = world.distribute(model := Net(), optimizer := sgd(model.parameters()), **options)
    table, y = torch.arange(40.0).sin().view(8, 5), new_batch()[1]
    batch = split(world, run, (table[1:7], y))
    for _ in range(2):
        world.train_on(batch, lambda m, b: squared_error(m, (b[0].mul_(0.5), b[1])), model, optimizer, False)
        world.note("tensors", {"table": table})
        table.data.add_(1)


def with_cached_batches(world):
    run = world.distribute(Net())
    loader = DataLoader([new_batch(), new_batch()], None)
    batches = run.batches(loader) if world.strategy else loader
    for x, _ in itertools.chain(batches, batches):
        world.note("tensors", {"x": x.mul_(2)})


def with_a_kept_view(world):
    run, kept = world.distribute(Net()), []
    batch = split(world, run, new_batch())
    for _ in range(2):
        run.backward(lambda model, b: (kept.append(b[0][1:, 2]), squared_error(model, b))[1], batch)
        batch[0].add_(1)
        kept[-1].mul_(2)
        world.note("tensors", {"x": batch[0], "first": kept[0], "last": kept[-1]})


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize(
    ("script", "strategy"),
    [
        (with_overlapping_fields, "zero3"),
        (with_a_table, "zero3"),
        (functools.partial(with_a_table, micro_batches=2), "zero3"),
        (with_a_table, "tp=2"),
        (with_cached_batches, "zero3"),
        (with_a_kept_view, "tp=2"),
    ],
)
def test_a_write_shows_wherever_one_device_shares_memory(crew, script, strategy):
    assert_parity(crew, script, strategy)


def test_a_write_to_the_whole_tensor_shows_in_inference_mode():
    def script(comm):
        with sw.distribute(Net()) as run, torch.inference_mode():
            x = run.split(whole := torch.zeros(8, 4))
            whole.add_(1)
            return x.mul_(2).sum().item(), whole.sum().item()

    assert on_threads(script) == [(64, 64)] * 2


def test_a_batch_lets_go_of_what_it_was_split_from():
    def script(comm):
        with sw.distribute(Net()) as run:
            whole = torch.ones(8, 5)
            memory, x = weakref.ref(whole.untyped_storage()), run.split(whole[:6])
            whole.add_(1)
            del whole
            return x.mul_(2).sum().item(), memory()

    assert on_threads(script) == [(120, None)] * 2


def test_batches_that_are_split_in_advance_do_not_keep_what_they_were_split_from():
    def script(comm):
        with sw.distribute(Net()) as run:
            memories, batches = [], []
            for _ in range(3):
                memories.append(weakref.ref((whole := torch.ones(8, 5)).untyped_storage()))
                batches.append(run.split(whole))
            del whole
            return [each() is None for each in memories], len(batches)

    assert on_threads(script) == [([True, True, False], 3)] * 2


@pytest.mark.parametrize("meanwhile", ["a read", "another split"])
def test_the_last_write_to_a_tensor_that_is_then_freed_shows_in_its_split(meanwhile):
    def script(comm):
        with sw.distribute(Net()) as run:
            whole = torch.ones(8, 5)
            memory, x = weakref.ref(whole.untyped_storage()), run.split(whole)
            x.sum() if meanwhile == "a read" else run.split(torch.ones(2))
            whole.add_(1)
            del whole
            run.split(torch.ones(2))
            return memory(), x.sum().item()

    assert on_threads(script) == [(None, 80)] * 2


def test_two_splits_of_a_tensor_share_their_writes_after_it_is_freed():
    def script(comm):
        with sw.distribute(Net()) as run:
            whole = torch.ones(8, 5)
            x, y = run.split(whole[:, :-1]), run.split(whole[:, 1:])
            del whole
            before = x.sum().item(), y.sum().item()
            x.add_(1)
            return *before, y.sum().item()

    assert on_threads(script) == [(32, 32, 56)] * 2


def test_a_write_that_would_have_to_pass_a_gradient_to_the_whole_tensor_is_refused():
    def script(comm):
        with sw.distribute(Net()) as run:
            made = torch.ones(6, 5, requires_grad=True) * 2
            run.split(made * 2).relu_()
            run.split(made).detach().clamp_(0, 1)
            assert made.max() == 1
            with pytest.raises(sw.UsageError, match="cannot pass its gradient"):
                run.split(made).relu_()

    on_threads(script)


# --- The earlier gradients ---

CLEARING = {
    "the optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "the model": lambda model, optimizer: model.zero_grad(),
    "the optimizer, in place": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "the model, in place": lambda model, optimizer: model.zero_grad(set_to_none=False),
}


def clearing_in_the_step(world, ways, **options):
    run = world.distribute(model := Net(), optimizer := sgd(model.parameters()), **options)

    def loss_fn(model, batch):
        CLEARING[way](model, optimizer)
        return squared_error(model, batch)

    for way in ways * 2:  # noqa: B007
        for batch in run.batches(rows(6), 6):
            world.train_on(batch, squared_error, model, optimizer, plain_loop=False)
            world.note("losses", run.backward(loss_fn, batch))
            world.step(optimizer)


@pytest.mark.slow
@on(["gloo"], [2])
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", {}),
        ("zero3", {"micro_batches": 2}),
        ("zero2", {"batch": "local", "micro_batches": 2}),
        ("tp=2", {}),
    ],
)
def test_loss_fn_may_clear_the_earlier_gradients(crew, strategy, options):
    ways = list(CLEARING)[: 2 if strategy == "tp=2" else None]
    assert_parity(crew, functools.partial(clearing_in_the_step, ways=ways, **options), strategy)


def reading_the_earlier_gradients(world):
    run = world.distribute(model := Net(), micro_batches=3)

    def loss_fn(model, batch):
        earlier = model.head.weight.grad
        return squared_error(model, batch) * (1 if earlier is None else 1 + whole(earlier).norm())

    for _ in range(3):
        world.note("losses", run.backward(loss_fn, split(world, run, new_batch())))
    world.note("gradients", {"head": model.head.weight.grad})


@pytest.mark.slow
@on(["gloo"], [2])
def test_every_micro_batch_reads_the_earlier_gradients(crew):
    assert_parity(crew, reading_the_earlier_gradients, "zero3")


def stepping(model, batch):
    sgd(dict.values(model.head._parameters)).step()
    return squared_error(model, batch)


def test_an_optimizer_that_each_micro_batch_would_step_is_refused():
    def script(comm):
        other = sgd([torch.ones(1)])
        with sw.distribute(Net(), micro_batches=2) as run:
            batch = run.split(new_batch())
            with pytest.raises(sw.UsageError, match="each would step this optimizer"):
                run.backward(lambda model, b: other.step() or squared_error(model, b), batch)

    on_threads(script)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_graph_behind_the_gradients_is_refused():
    def script(comm):
        with sw.distribute(model := Net()) as run:
            loss = squared_error(model, run.split(new_batch()))
            with pytest.raises(sw.UsageError, match=r"create_graph=True.*Use torch\.autograd\.grad"):
                loss.backward(create_graph=True)

    on_threads(script)


def with_its_own_backward(model, batch):
    squared_error(model, batch).backward()
    return squared_error(model, batch)


def clearing_in_place(model, batch):
    model.zero_grad(set_to_none=False)
    return squared_error(model, batch)


@pytest.mark.parametrize(
    ("options", "loss_fn", "message"),
    [
        ({}, with_its_own_backward, "loss_fn calls backward itself"),
        ({}, stepping, "while its model runs"),
        ({"strategy": "tp=2"}, clearing_in_place, r"zero_grad\(set_to_none=False\) does"),
        ({"batch": "local"}, clearing_in_place, "gradients on only some ranks"),
    ],
)
def test_other_changes_to_gradients_in_the_step_are_refused(options, loss_fn, message):
    def script(comm):
        with sw.distribute(Net(), **options) as run:
            (batch,) = run.batches(rows(size := 1 if "batch" in options else 4), size)
            run.backward(squared_error, batch)
            with pytest.raises(sw.ShardwiseError, match=message):
                run.backward(loss_fn, batch)

    on_threads(script)


# --- The script's variables, in micro-batches ---


@dataclasses.dataclass(slots=True)
class Warmup:
    calls: int = 0

    def weight(self):
        self.calls += 1
        return 1 if self.calls < 100 else 2


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.warmup = Warmup()

    def forward(self, x):
        return super().forward(x) / self.warmup.weight()


def by_a_closure():
    calls = 0

    def weight():
        nonlocal calls
        calls += 1
        return 1

    return weight


def by_a_dict():
    state = {"step": 0}

    def weight():
        state["step"] += 1
        return 1

    return weight


def by_a_tensor():
    mean = torch.ones(())
    return lambda: mean.data.mul_(0.5)


def by_a_scheduler():
    scheduler = torch.optim.lr_scheduler.StepLR(sgd([torch.ones(1)]), 100)
    scheduler.optimizer.step()
    return lambda: scheduler.step() or 1


def by_a_teacher():
    teacher = nn.Linear(2, 2)
    return lambda: [each.data.mul_(0.5) for each in teacher.parameters()] and 1


def by_a_list():
    return functools.partial(list.pop, [3.0, 2.0, 1.0])


def by_a_history():
    history = []
    return lambda: history.append(None) or 1 + (len(history) > 100)


def by_a_library_s_attribute():
    from transformers import TrainerState

    state = TrainerState()

    def weight():
        state.global_step += 1
        return 1

    return weight


def by_a_library_s_method():
    from transformers import EarlyStoppingCallback, TrainerState

    stopping, state = EarlyStoppingCallback(), TrainerState(best_metric=0.0)
    return lambda: (
        stopping.check_metric_value(types.SimpleNamespace(greater_is_better=True), state, None, -1) or 1
    )


def by_a_tuple():
    schedules = (Warmup(),)
    return lambda: sum(each.weight() for each in schedules)


def by_a_queue():
    queue = collections.deque(torch.ones(3))
    return lambda: queue.popleft()


@pytest.mark.parametrize(
    ("build", "make", "message"),
    [
        (Net, by_a_closure, "each would move calls on"),
        (Net, by_a_dict, "each would move step on"),
        (Net, by_a_tensor, "each would move mean on"),
        (Net, by_a_scheduler, "each would move last_epoch on"),
        (Net, by_a_teacher, "each would move the parameter weight on"),
        (Net, lambda: Warmup().weight, "each would move calls on"),
        (Scaled, lambda: lambda: 1, "each would move calls on"),
        (Net, by_a_history, "each would move history on"),
        (Net, by_a_library_s_attribute, "each would move global_step on"),
        (Net, by_a_library_s_method, "each would move early_stopping_patience_counter on"),
        (Net, by_a_tuple, "each would move calls on"),
        (Net, by_a_queue, "each would move queue on"),
        (Net, by_a_list, r"an operator or a number at .*test_side_effects.py:\d+ differs"),
    ],
)
def test_state_that_each_micro_batch_would_move_on_is_refused(build, make, message):
    def script(comm):
        weight = make()
        with sw.distribute(build(), micro_batches=2) as run:
            batch = run.split(new_batch())
            with pytest.raises(sw.UsageError, match=message):
                run.backward(lambda model, b: squared_error(model, b) * weight(), batch)

    on_threads(script)


def with_harmless_state(world):
    from datasets.utils import tqdm
    from transformers import TrainerState

    bar, trainer = tqdm(file=io.StringIO()), TrainerState()
    run = world.distribute(model := Net(), optimizer := sgd(model.parameters()), micro_batches=3)
    state, noise = types.SimpleNamespace(epoch=0, seen=-1, seconds=0.0, log=[]), torch.empty(6, 3)
    column = torch.ones(1, 3)[:, 0]

    def loss_fn(model, batch):
        if state.seen != state.epoch:
            state.seen = state.epoch
            optimizer.param_groups[0]["lr"] /= 2
        state.seconds = time.perf_counter()
        state.log.append(len(batch[0]))
        trainer.log_history.append({})
        bar.update()
        sgd([column.clone().requires_grad_()]).step()
        return squared_error(model, (batch[0], batch[1] + noise.normal_())) * (state.epoch + 1)

    for state.epoch in range(3):
        world.train_on(split(world, run, new_batch()), loss_fn, model, optimizer, plain_loop=False)


@pytest.mark.slow
@on(["shm"], [2])
def test_micro_batches_leave_a_flag_a_clock_and_a_log_alone(crew):
    assert_parity(crew, with_harmless_state, "zero3")


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: iter([1.0, 2.0, 3.0]),
        lambda: itertools.cycle([1.0, 2.0]),
        lambda: (at / 10 for at in range(9)),
        lambda: iter(DataLoader([1.0, 2.0, 3.0])),
    ],
)
def test_an_iterator_that_micro_batches_would_each_advance_is_refused(make):
    def script(comm):
        weights = make()
        with sw.distribute(Net(), micro_batches=2) as run:
            batch = run.split(new_batch())
            run.backward(lambda model, b: squared_error(model, b) * bool(weights), batch)
            with pytest.raises(sw.UsageError, match="each would move the iterator weights on"):
                run.backward(lambda model, b: squared_error(model, b) * (next(weights) is not None), batch)

    on_threads(script)


def test_this_rank_s_rows_of_one_micro_batch_are_refused():
    def script(comm):
        with sw.distribute(Net(), micro_batches=2) as run:
            batch = run.split(new_batch())
            with pytest.raises(sw.UsageError, match=r"run\.local at .* all the micro-batches"):
                run.backward(lambda model, b: run.local(model(b[0])).mean(), batch)

    on_threads(script)
