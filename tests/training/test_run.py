"""The members of `Run`, and stock code on a sharded model."""

import copy
import dataclasses
import gc
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import default_collate

import shardwise as sw
from tests.crew import on
from tests.training.models import LLAMA, Net, llama, rows, squared_error, texts
from tests.training.parity import STRATEGIES, sgd, whole

CASES = []


def case(function):
    CASES.append(function)
    return function


def twins(build=Net):
    """A model to distribute, and its plain twin."""
    torch.manual_seed(0)
    model = build()
    return model, copy.deepcopy(model)


def share(run, samples):
    return next(iter(run.batches(samples, len(samples))))


def step(run, model, optimizer, samples, loss_fn=squared_error):
    run.backward(loss_fn, share(run, samples)) if run else loss_fn(model, default_collate(samples)).backward()
    optimizer.step()
    optimizer.zero_grad()


@case
def evaluate_is_the_loss_of_everything_as_one(comm, strategy):
    model, plain = twins(llama)
    model.model.norm.eval()
    with sw.distribute(model, strategy=strategy) as run:

        def loss_fn(model, batch):
            assert len(batch["labels"])
            assert not model.training
            assert not torch.is_grad_enabled()
            return LLAMA.loss(model, batch)

        batches = run.batches(texts(7), 3, shuffle=True)
        next(iter(batches))
        expected = LLAMA.loss(plain, default_collate(texts(7)))
        assert_close(run.evaluate(loss_fn, batches), expected)
        assert (batches.epoch, len(list(batches))) == (0, 2)
        assert (model.training, model.model.norm.training) == (True, False)
        uneven = [default_collate([row]) for row in texts(7)[: 5 * comm.rank][5 * (comm.rank == 2) :]]
        assert_close(run.evaluate(loss_fn, uneven), expected)  # The ranks have 0, 5 and 2 batches.


@case
def metrics_are_global_means(comm, strategy):
    model, plain = twins()

    def loss_fn(model, batch):
        error = model(batch[0]) - batch[1]
        return sw.Loss(error.square().mean(), metrics={"bias": error.mean(), "one": 1})

    expected = {"bias": loss_fn(plain, default_collate(rows(5))).metrics["bias"].item(), "one": 1}
    with sw.distribute(model, strategy=strategy, micro_batches=2) as run:
        run.backward(loss_fn, share(run, rows(5)))
        assert run.metrics == pytest.approx(expected, rel=1e-5)
        run.evaluate(squared_error, run.batches(rows(5), 2))
        assert run.metrics == {}
        run.evaluate(loss_fn, run.batches(rows(5), 2))
        assert run.metrics == pytest.approx(expected, rel=1e-5)


@case
def predict_and_gather_join_rows_in_order(comm, strategy):
    model, plain = twins()

    def fn(model, batch):
        assert len(batch[0])
        return {"y": (model(batch[0]), None), "signs": [bool(value > 0) for value in batch[0][:, 0]]}

    with sw.distribute(twins()[0], strategy=strategy) as run:
        for count, function in ((7, fn), (2, fn), (3, squared_error)):
            expected = function(plain, default_collate(rows(count)))
            assert_close(run.predict(function, share(run, rows(count))), expected)
    with sw.distribute(model, strategy=strategy, batch="local") as run:
        for count in (7, 2):
            assert_close(run.predict(fn, share(run, rows(count))), fn(plain, default_collate(rows(count))))
        mine = torch.full((comm.rank, 2), comm.rank) if comm.rank else torch.empty(0)
        assert run.gather(mine).tolist() == [[1, 1], [2, 2], [2, 2]]
        with pytest.raises(sw.UsageError, match=r"use run\.evaluate"):
            run.predict(squared_error, share(run, rows(3)))
        with pytest.raises(sw.UsageError, match=r"rank 1 gave float32\[\*, 3\]"):
            run.gather(torch.ones(1, 2 + (comm.rank == 1)))


@case
def ranks_generate_different_lengths_and_train_on(comm, strategy):
    model, plain = twins(llama)
    optimizers = sgd(model.parameters()), sgd(plain.parameters())
    options = {"max_new_tokens": 2 + 3 * comm.rank, "do_sample": False, "pad_token_id": 0}
    with sw.distribute(model, optimizers[0], strategy) as run:
        for _ in range(2):
            step(run, model, optimizers[0], texts(), LLAMA.loss)
            step(None, plain, optimizers[1], texts(), LLAMA.loss)
            with run.gathered():
                assert model.lm_head.weight is model.model.embed_tokens.weight
                assert_close(*(each.generate(torch.tensor([[5, 6]]), **options) for each in (model, plain)))
        assert_close(run.full_state_dict(), plain.state_dict())


@case
def writes_while_gathered_take_effect_once(comm, strategy):
    model, plain = twins()
    with sw.distribute(model, strategy=strategy) as run:
        snapshot = run.full_state_dict()
        with run.gathered(), torch.no_grad():
            model.stem.weight.add_(1)
            model.temperature.data.mul_(2)
            if comm.rank == 1:
                model.head.weight.data.zero_()
        assert_close(snapshot, plain.state_dict())
        plain.stem.weight.data.add_(1), plain.temperature.data.mul_(2), plain.head.weight.data.zero_()
        assert_close(run.full_state_dict(), plain.state_dict())
        assert_close(model(torch.ones(1, 5)), plain(torch.ones(1, 5)))


@case
def sharding_does_not_leak(comm, strategy):
    model, plain = twins(llama)
    model.model.norm.requires_grad_(False), plain.model.norm.requires_grad_(False)
    model.lm_head.weight.label = "mine"

    def outline(model):
        return [
            (name, p.shape, p.requires_grad, isinstance(p, nn.Parameter))
            for name, p in model.named_parameters()
        ]

    with sw.distribute(model, strategy=strategy) as run:
        run.backward(LLAMA.loss, share(run, texts()))
        assert outline(model) == outline(plain)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.lm_head.weight.label == "mine"
        assert_close({name: whole(value) for name, value in model.state_dict().items()}, plain.state_dict())
        doubled = {name: 2 * value for name, value in plain.state_dict().items()}
        model.load_state_dict(doubled)
        assert_close(run.full_state_dict(), doubled)


@case
def optimizers_and_references_from_any_time_work(comm, strategy):
    model, plain = twins()

    def train(model, distribute):
        kept = list(model.parameters())
        passed, forgotten = sgd(model.stem.parameters()), sgd(model.head.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(passed, 1, 0.5)
        run = distribute([passed])
        later = sgd(model.blocks.parameters())
        for _ in range(3):
            batch = share(run, rows(4)) if run else default_collate(rows(4))
            run.backward(squared_error, batch) if run else squared_error(model, batch).backward()
            nn.utils.clip_grad_norm_(kept, 0.1)
            for optimizer in (passed, forgotten, later):
                optimizer.step()
            model.zero_grad()
            schedule.step()
        return run

    train(plain, lambda _: None)
    with train(model, lambda optimizers: sw.distribute(model, optimizers, strategy)) as run:
        assert_close(run.full_state_dict(), plain.state_dict())


@case
def deferred_gradients_can_be_dropped_or_stepped_on(comm, strategy):
    model, plain = twins()
    optimizer = sgd(model.parameters())
    with sw.distribute(model, optimizer, strategy) as run:
        with run.no_sync():
            run.backward(squared_error, share(run, rows(5, seed=1)))
        optimizer.zero_grad()
        run.backward(squared_error, share(run, rows(4)))
        before = run.comm.bytes_sent
        with run.no_sync():
            run.backward(squared_error, share(run, rows(2)))
        deferred = run.comm.bytes_sent - before
        optimizer.step()
        assert run.comm.bytes_sent - before > deferred
        squared_error(plain, default_collate(rows(4))).backward()
        step(None, plain, sgd(plain.parameters()), rows(2))
        assert_close(run.full_state_dict(), plain.state_dict())


@case
def two_forwards_then_two_backwards(comm, strategy):
    model, plain = twins()
    with sw.distribute(model, strategy=strategy) as run:
        for each, cut in ((model, lambda samples: share(run, samples)), (plain, default_collate)):
            first, second = (squared_error(each, cut(rows(6, seed=seed))) for seed in (1, 2))
            first.backward(retain_graph=True), second.backward(), first.backward()
        assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])

        loss = squared_error(model, share(run, rows(6)))
        sgd(model.parameters()).step()
        with pytest.raises((RuntimeError, sw.UsageError), match=r"in ?place"):
            loss.backward()
        run.backward(squared_error, share(run, rows(6)))


@case
def a_second_model_and_an_average_of_the_first(comm, strategy):
    (first, plain_first), (second, plain_second) = twins(), twins(lambda: nn.Linear(3, 3))
    with (
        sw.distribute(first, strategy=strategy, micro_batches=2) as run,
        sw.distribute(second, strategy=strategy),
    ):
        average = copy.deepcopy(first)
        run.backward(lambda model, batch: F.mse_loss(second(model(batch[0])), batch[1]), share(run, rows(5)))
        squared_error(nn.Sequential(plain_first, plain_second), default_collate(rows(5))).backward()
        for each, plain in ((first, plain_first), (second, plain_second)):
            assert_close([whole(p.grad) for p in each.parameters()], [p.grad for p in plain.parameters()])
        average.stem.weight.detach().lerp_(first.stem.weight.detach() + 2, 0.5)
        assert_close(whole(average.stem.weight), plain_first.stem.weight + 1)


@case
def a_sharded_teacher_is_served_by_ranks_without_rows(comm, strategy):
    (student, plain_student), (teacher, plain_teacher) = twins(), twins(lambda: Net(depth=2))

    def distil(teacher):
        return lambda model, batch: F.mse_loss(model(batch[0]), torch.no_grad()(teacher)(batch[0]))

    with sw.distribute(student, strategy=strategy) as run, sw.distribute(teacher, strategy=strategy):
        expected = distil(plain_teacher)(plain_student, default_collate(rows(1)))
        assert_close(run.backward(distil(teacher), share(run, rows(1))), expected)
        assert_close(run.evaluate(distil(teacher), run.batches(rows(1), 1)), expected)
        assert_close(
            run.predict(lambda _, b: teacher(b[0]), share(run, rows(1))), plain_teacher(rows(1)[0][0][None])
        )


@case
def rows_of_different_lengths_in_a_list(comm, strategy):
    model, plain = twins()
    samples = [torch.ones(length, 5) / length for length in (9, 2, 1, 5, 4, 4, 7)]

    def outputs(model, batch):
        return [model(sample) for sample in batch]

    def loss_fn(model, batch):
        return torch.stack([output.square().mean() for output in outputs(model, batch)]).mean()

    with sw.distribute(model, strategy=strategy, micro_batches=2, batch="local") as run:
        for batch, start in zip(run.batches(samples, 5, collate_fn=list), (0, 5), strict=True):
            assert_close(run.backward(loss_fn, batch), loss_fn(plain, samples[start : start + 5]))
            assert_close(run.predict(outputs, batch), outputs(plain, samples[start : start + 5]))


@case
def a_model_is_freed_with_or_without_close(comm, strategy):
    for close in (True, False):
        model = Net()
        run = sw.distribute(model, strategy=strategy)
        run.backward(squared_error, share(run, rows(3)))
        remains = [weakref.ref(model), weakref.ref(model.stem.weight)]
        (run if close else run.comm).close()
        del model, run
        gc.collect()
        assert [remnant() for remnant in remains] == [None, None]


@case
def losses_that_only_look_like_a_mean_warn(comm, strategy):
    def entropy(model, batch, **options):
        return F.cross_entropy(model(batch[0]), batch[1].argmax(1), **options)

    for loss_fn in (
        lambda model, batch: entropy(model, batch, reduction="sum"),
        lambda model, batch: (entropy(model, batch, reduction="none") * (batch[0][:, 0] > 0)).sum() / 2,
        lambda model, batch: entropy(model, batch) * batch[0].mean(),
    ):
        with (
            sw.distribute(Net(), strategy=strategy, batch="local") as run,
            pytest.warns(sw.ShardwiseWarning, match="sw.Loss"),
        ):
            run.backward(loss_fn, share(run, rows(6)))


@case
def buffers_stay_level_and_an_empty_rank_leaves_them_alone(comm, strategy):
    model, plain = twins(lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)))
    batch = [tensor[: 4 * (comm.rank == 1)] for tensor in default_collate(rows(4))]
    with sw.distribute(model, strategy=strategy) as run:
        assert_close(run.backward(squared_error, batch), squared_error(plain, default_collate(rows(4))))
        assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


@case
def dropout_differs_between_ranks_and_spares_the_script(comm, strategy):
    masks = []

    def loss_fn(model, batch):
        masks.append(F.dropout(torch.ones(64)).tolist())
        return squared_error(model, batch)

    with sw.distribute(twins()[0], strategy=strategy, batch="local") as run:
        state = torch.get_rng_state()
        for _ in range(2):
            run.backward(loss_fn, share(run, rows(3)))
        assert_close(torch.get_rng_state(), state)
        assert len({tuple(mask) for theirs in comm.exchange(masks) for mask in theirs}) == 6


@case
def fp16_overflow_on_one_rank_skips_the_step_on_all(comm, strategy):
    model, plain = twins()
    optimizer = sgd(model.parameters())

    def tiny(model, batch):
        return squared_error(model, batch) * 1e-7  # Unscaled, its gradients would vanish in fp16.

    def poisoned(model, batch):
        return tiny(model, batch) + model.head.bias[0] * (torch.inf if comm.rank == 2 else 0)

    with sw.distribute(model, optimizer, strategy, precision="fp16") as run:
        run.backward(tiny, share(run, rows(6)))
        tiny(plain, default_collate(rows(6))).backward()
        assert_close(whole(model.stem.weight.grad), plain.stem.weight.grad, rtol=0.01, atol=2e-10)
        with pytest.warns(sw.ShardwiseWarning, match="skipped"):
            step(run, model, optimizer, rows(6), poisoned)
        assert (run.skipped_steps, run.loss_scale) == (1, 2**15)
        assert_close(run.full_state_dict(), plain.state_dict(), rtol=0, atol=0)
        with (
            pytest.raises(sw.ShardwiseError, match="steps in a row"),
            warnings.catch_warnings(action="ignore"),
        ):
            [step(run, model, optimizer, rows(6), poisoned) for _ in range(40)]


@case
def bf16_computes_low_and_keeps_fp32(comm, strategy):
    model, _ = twins(lambda: Net().bfloat16())
    model.register_buffer("exact", torch.tensor(257.0))
    seen = []
    model.stem.register_forward_hook(lambda module, _, output: seen.append(output.dtype))
    with sw.distribute(model, strategy=strategy, precision="bf16") as run:
        run.backward(squared_error, share(run, rows(3)))
        squared_error(model, share(run, rows(3))).backward()
        assert seen == [torch.bfloat16] * 2
        assert {tensor.dtype for p in model.parameters() for tensor in (p, p.grad)} == {torch.float32}
        assert model.exact == 257


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


@case
def a_plain_call_under_bf16_returns_fp32_in_any_container(comm, strategy):
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, _, output: ({"values": output}, Scores(output)))
    with sw.distribute(model, strategy=strategy, precision="bf16"):
        mapping, record = model(torch.ones(1, 2))
        assert (mapping["values"].dtype, record.values.dtype) == (torch.float32,) * 2


@case
def inexact_weighting_warns_once(comm, strategy):
    def mixed(model, batch):
        loss = LLAMA.loss(model, batch)
        loss += model.model.norm.weight.sum()
        return loss

    with (
        sw.distribute(llama(), strategy=strategy, batch="local") as run,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", sw.ShardwiseWarning)
        run.backward(mixed, share(run, texts(1) * 5))
        assert not caught
        for _ in range(2):
            run.backward(mixed, share(run, texts()))
            LLAMA.loss(run._model, share(run, texts(1) * 4)).backward()
        assert [("sw.Loss" in str(w.message), "run.backward" in str(w.message)) for w in caught] == [
            (True, False),
            (False, True),
        ]


@on(["shm", "gloo"], [3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_run(crew, strategy, function):
    crew.run(function, strategy)


@on(["shm"], [2])
def test_backward_runs_no_weak_references_callback_to_swallow_a_ctrl_c(crew):
    def task(comm):
        called = set()
        with sw.distribute(Net()) as run:  # A process looks each rule up once, on torch's fake tensors.
            run.backward(squared_error, default_collate(rows(2)))
        with sw.distribute(Net()) as run:
            gc.collect()
            sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_qualname))
            try:
                run.backward(squared_error, default_collate(rows(2)))
            finally:
                sys.setprofile(None)
        assert "Unsharder._unshard" in called
        assert not [name for name in called if name.startswith("Weak") and name.endswith("remove")]

    crew.run(task)


def test_print_prints_once(capfd):
    sw.spawn(lambda comm: sw.distribute(Net()).print("hello", comm.world_size), 3, "threads")
    assert capfd.readouterr().out == "hello 3\n"


def pack(samples):
    return torch.cat(samples)[None]


def mean_embedding(model, ids):
    return model(ids).mean()


@pytest.mark.parametrize(("strategy", "ranks"), [("zero3", 1), ("zero3", 2), ("tp=2", 2)])
def test_micro_batches_of_a_packed_row_are_refused(strategy, ranks):
    def script(_):
        with sw.distribute(nn.Embedding(40, 4), strategy=strategy, micro_batches=8) as run:
            packed = next(iter(run.batches(list(torch.arange(40).split(5)), 8, collate_fn=pack)))
            with pytest.raises(sw.UsageError, match="micro_batches=8 splits a batch by its rows"):
                run.backward(mean_embedding, packed)

    sw.spawn(script, ranks, "threads", timeout=60)


def test_micro_batches_of_one_row_are_refused_only_at_first_and_if_it_may_be_packed():
    with sw.distribute(nn.Embedding(40, 4), micro_batches=8) as run:
        with pytest.raises(sw.UsageError, match="a single row"):
            run.backward(mean_embedding, torch.arange(40)[None])
        assert run.backward(mean_embedding, next(iter(run.batches(torch.arange(40)[None], 1)))).isfinite()
        assert run.backward(mean_embedding, torch.arange(40)[None]).isfinite()


class SplitByTorch(torch.utils.data.IterableDataset):
    def __iter__(self):
        dist = torch.distributed
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return iter(range(rank, 16, size))


def ids_seen(comm, strategy, dataset):
    with sw.distribute(nn.Linear(4, 4), strategy=strategy) as run:
        return [each for ids in run.batches(dataset, 4, sharded=True) for each in run.gather(ids).tolist()]


@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
def test_a_stream_may_ask_torch_for_its_rank(strategy):
    """New ranks, in which no earlier run has started torch's group."""
    for ids in sw.spawn(lambda comm: ids_seen(comm, strategy, SplitByTorch()), 2, "threads", timeout=60):
        assert sorted(ids) == list(range(16))


def test_a_sharded_stream_that_is_the_same_on_all_ranks_is_refused():
    with pytest.raises(sw.UsageError, match="gives ranks 0 and 1 the same samples"):
        sw.spawn(lambda comm: ids_seen(comm, "zero3", iter(range(16))), 2, "threads", timeout=60)
