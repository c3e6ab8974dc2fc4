"""Modules that treat each row alone run on local rows, and no other does."""

import contextlib
import copy
import ctypes
import functools
import logging
import math
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests import zoo
from tests.crew import on
from tests.global_batch.test_training import balanced_mixtral, clip, on_threads
from tests.training.parity import assert_traces, sgd, train

WIDTH = 4
ROWS = (6, 6, 7, 6, 2, 1, 6)
TABLE, INDICES = torch.arange(8.0), torch.tensor([0])
LATE = 3
"""The call from which a module changes its ways."""


class Middle(nn.Module):
    """`body(self, x)` between two layers. It counts its calls."""

    def __init__(self, body):
        super().__init__()
        self.body, self.calls = body, 0
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.cell, self.centring = nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.centring.forward = types.MethodType(lambda layer, x: x - x.mean(0) + layer.bias, self.centring)
        self.gate = nn.Parameter(torch.zeros(()))
        self.table = nn.Parameter(torch.zeros(8, WIDTH))
        self.register_buffer("seen", torch.zeros(WIDTH))
        self.kept, self.samples = None, 0

    @property
    def is_late(self):
        return self.calls >= LATE

    def forward(self, x):
        self.calls += 1
        return self.after(self.body(self, self.before(x)).tanh())


class Kernel(torch.autograd.Function):
    """Copies by address, as a kernel in C or Triton would. It may reverse the rows."""

    @staticmethod
    def forward(ctx, x, reverses):
        ctx.reverses, x = reverses, x.contiguous()
        y = torch.empty_like(x)
        ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return y.flip(0) if reverses else y

    @staticmethod
    def backward(ctx, gradient):
        return Kernel.apply(gradient, ctx.reverses), None


class Scaling(torch.autograd.Function):
    """A kernel that multiplies by a weight. `fault` changes its two gradients, and `centres` its result."""

    @staticmethod
    def forward(ctx, x, weight, fault, centres):
        ctx.save_for_backward(x, weight)
        ctx.fault, ctx.centres, y = fault, centres, np.empty(x.shape, np.float32)
        ctypes.memmove(y.ctypes.data, (x := x.contiguous()).data_ptr(), x.nbytes)
        return torch.from_numpy(y - y.mean(0) if centres else y) * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        dx, dw = ctx.fault(gradient * weight, (gradient * (x - ctx.centres * x.mean(0))).sum(0))
        return dx - ctx.centres * dx.mean(0), dw, None, None


def scaling(fault):
    return lambda self, x: Scaling.apply(x, self.after.bias, fault, False)


def by_values(change):
    """A kernel that applies `change` to an array of all the rows that it is given."""

    def body(self, x):
        array, x = np.empty(x.shape, np.float32), x.contiguous()
        ctypes.memmove(array.ctypes.data, x.data_ptr(), x.nbytes)
        with np.errstate(all="ignore"):
            return x * torch.from_numpy(np.full_like(array, change(array)))

    return body


OPTIONS = {"factor": 2}


class Tidy(Kernel):
    """It reads a table, and clears its context."""

    @staticmethod
    def backward(ctx, gradient):
        ctx.reverses = None
        return gradient * OPTIONS["factor"], None


class Averaging(Kernel):
    """It keeps a statistic of its gradients."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return Kernel.forward(ctx, x, False)

    @staticmethod
    def backward(ctx, gradient):
        ctx.module.samples = ctx.module.samples / 2 + gradient.norm().item()
        return gradient / ctx.module.samples, None


def in_a_reentrant_checkpoint(body):
    return lambda self, x: Kernel.apply(checkpoint(body, self, x, use_reentrant=True), False)


@torch.library.custom_op("tests::sine", mutates_args=())
def sine(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x.sin()


def keep_inputs(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.limit = inputs[1]


sine.register_autograd(
    lambda ctx, gradient: ((gradient * ctx.saved_tensors[0].cos()).clamp(-ctx.limit, ctx.limit), None),
    setup_context=keep_inputs,
)


class Flash(torch.autograd.Function):
    """Calls a registered operator each way, as flash-attn does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return sine(x, 0.0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * sine(ctx.saved_tensors[0] + math.pi / 2, 0.0)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


class Clipped(Centred):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


def clearing(self, x):
    x = x.clone()
    x[INDICES[: self.is_late]] = 0
    return x


def scaled_by_earlier_rows(self, x):
    return x * getattr(self, "scale", TABLE[1])


def routed(self, x, capacity=None):
    choice, y = x[:, :3].argmax(1), torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        (rows,) = torch.where(choice == number)
        y = y.index_add(0, rows[:capacity], expert(x[rows[:capacity]]))
    return y


def with_state(self, x):
    self.seen.lerp_(x.detach().mean(0), 0.5)
    return x + self.seen


def halting(self, x):
    for _ in range(9):
        if ((x := x / 2).abs() < 1).all():
            break
    return x


def counting_samples(self, x, always=True):
    self.samples += len(x) * (always or self.is_late)
    return x * (self.samples > 15)


def storing(self, x, always=True):
    if always or self.is_late:
        self.kept = x
    return x


def hooked(self, x):
    x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


LOCAL = {
    "layers": lambda self, x: x,
    "zeros of the batch's size": lambda self, x: torch.cat([x, torch.zeros(len(x), 1)], 1)[:, 1:],
    "a parameter for all rows": lambda self, x: x + self.table[:1].expand(len(x), -1),
    "a later branch": lambda self, x: x.sin() if self.is_late else x,
    "a check for NaN": lambda self, x: x * 0 if x.isnan().any() else x,
    "a class for each row": lambda self, x: x * x[torch.arange(len(x)), x.argmax(1)][:, None],
    "a kernel": lambda self, x: Kernel.apply(x, False),
    "a kernel with a weight": scaling(lambda dx, dw: (dx, dw)),
    "a kernel that reads a table in backward": lambda self, x: Tidy.apply(x, False),
    "an operator with a backward pass": lambda self, x: sine(x, math.inf),
    "a function that calls operators": lambda self, x: Flash.apply(x),
    "routing": routed,
}
NOT_LOCAL = {
    "a mean": lambda self, x: x - x.mean(0),
    "a mean behind a gate at zero": lambda self, x: x + self.gate * x.mean(0),
    "a flip behind a gate at zero": lambda self, x: x + self.gate * x.flip(0),
    "the length": lambda self, x: x * 6 / len(x),
    "the length behind a gate at zero": lambda self, x: x + self.gate * (x / len(x)),
    "that, beside a constant equal to the length": lambda self, x: x / 6 + self.gate * (x / len(x)),
    "a branch on the length": lambda self, x: x.sin() if len(x) > 5 else x,
    "a branch on a length that comes later": lambda self, x: x.sin() if len(x) > 6 else x,
    "a later branch on the length": lambda self, x: x.sin() if self.is_late and len(x) > 5 else x,
    "routing and a branch on the length": lambda self, x: routed(self, x.sin() if len(x) == 7 else x),
    "routing and a backward pass across rows": lambda self, x: routed(self, Centred.apply(x)),
    "a bound that is all the rows at first": lambda self, x: torch.cat(
        [x[: (n := 3 if self.is_late else 6)].sin(), x[n:]]
    ),
    "a branch on a later shape": lambda self, x: x.sin() if 2 * x.shape[0] > 13 else x,
    "a branch on a later remainder": lambda self, x: x.sin() if x.size(0) % 8 == 7 else x,
    "a factor of the shape": lambda self, x: x + self.gate * (x / x.shape[0]),
    "a layer with another forward": lambda self, x: self.centring(x),
    "a state for each row in a child": lambda self, x: self.cell(x, self.table[: x.shape[0]]),
    "a fill at no index at first": lambda self, x: x.index_fill(0, INDICES[: self.is_late], 0),
    "pairs of rows": lambda self, x: (x[::2] - x[1:][::2].sum(0)).repeat_interleave(2, 0)[: len(x)],
    "weights that are equal at first": lambda self, x: x * (1 + self.is_late * TABLE)[: len(x), None],
    "an index that is empty at first": clearing,
    "a constant that later has a graph": scaled_by_earlier_rows,
    "a backward pass of a weight's own": lambda self, x: x * Clipped.apply(self.gate + 1),
    "a table at zero with an entry for each row": lambda self, x: x + self.table[: len(x)],
    "positions": lambda self, x: x + torch.arange(len(x))[:, None],
    "a later mean": lambda self, x: x - x.mean(0) if self.is_late else x,
    "a later dimension": lambda self, x: x - x.mean(0 if self.is_late else 1, keepdim=True),
    "a later shift": lambda self, x: x.roll(int(self.is_late), 0),
    "a branch that one rank would take": lambda self, x: x.sin() if (x > 3).any() else x,
    "noise": lambda self, x: x + torch.randn_like(x) + torch.randn(len(x), 1),
    "a buffer": with_state,
    "a count of samples": counting_samples,
    "a stored activation": storing,
    "an activation stored later": functools.partial(storing, always=False),
    "a backward pass across rows": lambda self, x: Centred.apply(x),
    "a hook on a gradient": hooked,
    "a kernel across rows": lambda self, x: Kernel.apply(x, True),
    "a kernel's backward pass across rows": scaling(lambda dx, dw: (dx - dx.mean(0), dw)),
    "a kernel that draws in backward": scaling(lambda dx, dw: (dx + torch.randn_like(dx) / 100, dw)),
    "a kernel that clips a gradient": scaling(lambda dx, dw: (dx.clamp(-0.01, 0.01), dw)),
    "a kernel that normalises a weight's gradient": scaling(lambda dx, dw: (dx, dw / dw.norm())),
    "a kernel across rows later": lambda self, x: Scaling.apply(
        x, self.after.bias, lambda *same: same, self.is_late
    ),
    "a kernel that keeps a statistic in backward": lambda self, x: Averaging.apply(x, self),
    "a kernel beside a backward pass that cannot be tested": in_a_reentrant_checkpoint(
        lambda self, x: Centred.apply(x)
    ),
    "an operator that clips a gradient": lambda self, x: sine(x, 0.01),
    "a kernel that clips only large gradients": scaling(lambda dx, dw: (dx.clamp(-20, 20), dw)),
    "a kernel that avoids an overflow": by_values(lambda rows: 0.5 if (abs(rows) > 1e6).any() else 1),
    "a kernel that counts repeated rows once": by_values(
        lambda rows: len(np.unique(rows, axis=0)) / len(rows)
    ),
    "a loop until all rows are small": halting,
    "a later factor of the length": lambda self, x: x * (1 + 0.1 * self.is_late * len(x)),
    "a later count of samples": functools.partial(counting_samples, always=False),
    "a later draw by Python": lambda self, x: x.sin() if self.is_late and random.random() < 0.5 else x,
    "the longest row": lambda self, x: x[:, : max((x > 2).sum(1).max().item(), 1)].sum(1, keepdim=True) + x,
    "routing with a capacity": functools.partial(routed, capacity=5),
}
BODIES = LOCAL | NOT_LOCAL


@contextlib.contextmanager
def logged(name):
    records, handler, log = [], logging.Handler(), logging.getLogger(f"shardwise.{name}")
    handler.emit = records.append
    log.addHandler(handler), log.setLevel(logging.DEBUG)
    try:
        yield records
    finally:
        log.removeHandler(handler), log.setLevel(logging.NOTSET)


def ways_of(records):
    found = (re.fullmatch(r"(.*) runs on (local|global|all).*", each.getMessage()) for each in records)
    return [each.groups() for each in found if each]


def batch_at(step):
    """From the fifth step on one row is large, and at the last all rows are alike."""
    x = torch.randn(ROWS[step], WIDTH, generator=torch.Generator().manual_seed(step))
    x[0] *= 30 if step >= LATE else 1
    return x[1:2].expand_as(x) + x / 100 if step == len(ROWS) - 1 else x


def train_middle(world, body, wrap=None):
    random.seed(0)
    model = nn.Sequential(Middle(BODIES[body]), nn.Linear(WIDTH, 2))
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer, recompute=wrap == "recompute")
    for step in range(len(ROWS)):
        x = run.split(batch_at(step)) if world.strategy else batch_at(step)
        if step >= LATE:
            model[0].scale = model[1](x).square().mean()
        loss = model(x).std()
        if (kept := model[0].kept) is not None:
            loss = loss + kept.var() / 100
        loss.backward()
        world.note("losses", loss)
        world.step(optimizer)
        optimizer.zero_grad()
    world.note("tensors", {"calls": torch.tensor(model[0].calls)})


def trained(comm, script, strategy):
    with logged("eager.local_blocks") as records:
        return train(script, strategy, comm.rank), ways_of(records)


def check(crew, script, strategy="zero3"):
    traces, ways = zip(*crew.run(trained, script, strategy), strict=True)
    assert_traces(traces, train(script), 1e-4)
    return ways[0]


@pytest.mark.slow
@on(["shm", "gloo"], [2, 3])
@pytest.mark.parametrize("body", BODIES)
def test_a_module_runs_on_local_rows_only_if_that_is_right(crew, body):
    ways = {way for name, way in check(crew, functools.partial(train_middle, body=body)) if name == "0"}
    assert (ways == {"local"}) == (body in LOCAL)


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize(
    "body",
    [
        "a later branch",
        "a later mean",
        "a kernel",
        "a kernel with a weight",
        "a kernel that clips a gradient",
    ],
)
def test_a_block_may_change_its_path_under_a_checkpoint(crew, body):
    check(crew, functools.partial(train_middle, body=body, wrap="recompute"))


@torch.library.custom_op("tests::marked", mutates_args=())
def marked(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, 1 + (x == 7).any())


@pytest.mark.parametrize(
    "body", [by_values(lambda rows: 1 + (rows == 7).any()), lambda self, x: x * marked(x.detach())]
)
def test_a_kernel_is_tested_again_on_later_rows(body):
    """Its rows interact for one value, which no test would think of. The block around it is local too."""

    class Marked(nn.Module):
        forward = body

    def script(_):
        with sw.distribute(model := nn.Sequential(Marked(), nn.Linear(WIDTH, 2))) as run:
            x = batch_at(0)
            for _ in range(16):
                model(run.split(x))
            x[0] = 7
            return model(run.split(x)).tolist(), run.gather(model[1](run.split(2 * x))).tolist()

    with logged("eager.local_blocks") as records, pytest.warns(sw.ShardwiseWarning, match="kernel of 0"):
        found, expected = zip(*on_threads(script), strict=True)
    assert found == expected
    assert ways_of(records).count(("the model", "local")) == 2


class Doubling(torch.autograd.Function):
    """Writes to its input by address."""

    @staticmethod
    def forward(ctx, x, says_so):
        np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))[:] *= 2
        if says_so:
            ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return Kernel.apply(gradient * 2, False), None


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_a_kernel_first(world, function, first_mode=contextlib.nullcontext):
    inner = nn.Sequential(Calling(function), nn.Linear(WIDTH, 2))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), inner)
    run = world.distribute(model, optimizer := sgd(model.parameters()))
    for step in range(3):
        with contextlib.nullcontext() if step else first_mode():
            loss = model(run.split(batch_at(step)) if world.strategy else batch_at(step)).std()
        if loss.requires_grad:
            loss.backward()
            world.step(optimizer)


@on(["gloo"], [3])
@pytest.mark.parametrize("says_so", [False, True])
def test_a_kernel_writes_to_its_module_s_argument_once(crew, says_so):
    check(crew, functools.partial(with_a_kernel_first, function=lambda x: Doubling.apply(x, says_so)))


@on(["gloo"], [3])
def test_a_backward_pass_is_tested_after_a_first_call_in_inference_mode(crew):
    check(
        crew, functools.partial(with_a_kernel_first, function=Centred.apply, first_mode=torch.inference_mode)
    )


def test_dropout_that_is_off_is_local_in_inference_mode():
    def script(_):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()).eval()
        with sw.distribute(model) as run, torch.inference_mode():
            model(run.split(batch_at(0)))

    with logged("eager.local_blocks") as records:
        on_threads(script)
    assert ways_of(records).count(("the model", "local")) == 2


def with_images(world, head, memory_format):
    """On two ranks, one has a single row."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), *head(), nn.Linear(4, 4))
    model.to(memory_format=memory_format)
    run = world.distribute(model, optimizer := sgd(model.parameters()))
    x = torch.arange(324.0).square().sin().view(3, 3, 6, 6).contiguous(memory_format=memory_format)
    y = model(run.split(x) if world.strategy else x)
    F.mse_loss(y, torch.arange(y.numel()).view(y.shape).cos()).backward()
    world.step(optimizer)


@on(["shm"], [2])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "head",
    [lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten()], lambda: [Calling(lambda x: x.flatten(2).mT)]],
    ids=["pooled", "tokens"],
)
def test_a_single_row_lies_in_memory_as_the_others_do(crew, head, memory_format):
    check(crew, functools.partial(with_images, head=head, memory_format=memory_format))


def with_views(world, function):
    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), Calling(function)])
    run = world.distribute(model, optimizer := sgd(model.parameters()))
    for step in range(2):
        x = model[0](run.split(batch_at(step)) if world.strategy else batch_at(step))
        first, *others = model[1](x)
        first.mul_(3).relu_()
        world.note("losses", loss := sum(each.std() for each in (x, first, *others)))
        loss.backward()
        world.step(optimizer)


@on(["gloo"], [3])
@pytest.mark.parametrize("function", [lambda x: [x[:, 0]], lambda x: [(y := x * 2)[:, 0], y]])
def test_a_module_s_results_stay_views(crew, function):
    check(crew, functools.partial(with_views, function=function))


def test_a_module_that_returns_a_view_may_be_part_of_a_block():
    def script(_):
        for first in (nn.Flatten(), Calling(lambda x: x[:, 0][: len(x) // 2 * 2])):
            with sw.distribute(model := nn.Sequential(first, nn.Linear(WIDTH, 2))) as run:
                model(run.split(torch.ones(6, 1, WIDTH)))

    with logged("eager.local_blocks") as records:
        on_threads(script)
    assert ways_of(records).count(("the model", "local")) == 2


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor", "ignore:The given NumPy array")
def test_a_module_may_be_given_quantised_and_read_only_tensors(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((1, WIDTH), np.float32))
    scale = torch.quantize_per_tensor(torch.full((WIDTH,), 2.0), 0.5, 0, torch.qint8)

    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return x * scale.dequantize()

    def script(comm):
        rows = torch.from_numpy(np.load(tmp_path / "rows.npy", mmap_mode="r"))
        with sw.distribute(model := Scaled(1, 1)) as run, torch.no_grad():
            return [model(run.join(own), scale).sum().item() for own in (rows, rows[comm.rank :])]

    assert on_threads(script) == [[16, 8]] * 2


def with_a_parameter_outside_forward(world):
    model = Middle(LOCAL["layers"])
    run = world.distribute(model, optimizer := sgd(model.parameters()))
    x = run.split(batch_at(4)) if world.strategy else batch_at(4)
    (model(x) * model.cell.bias_hh[:WIDTH] / model.after.bias.exp()).mean().backward()
    world.step(optimizer)


@on(["gloo"], [3])
def test_a_rank_without_rows_gathers_a_parameter_that_the_loss_uses(crew):
    check(crew, with_a_parameter_outside_forward)


def test_a_checkpoint_around_the_whole_model_recomputes_in_its_precision():
    def script(_):
        model, found = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)), []
        with sw.distribute(model, precision="bf16") as run:
            for call in (model, functools.partial(checkpoint, model, use_reentrant=False)):
                call(run.split(batch_at(0))).std().backward()
                found.append(model[0].weight.grad.full_tensor())
                model.zero_grad()
        assert torch.equal(*found)

    on_threads(script)


def in_one_checkpoint(world):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    run = world.distribute(model, optimizer := sgd(model.parameters()))
    x = run.split(batch_at(0)) if world.strategy else batch_at(0)
    checkpoint(model, x, use_reentrant=False).std().backward()
    world.step(optimizer)


@on(["gloo"], [3])
def test_a_checkpoint_may_go_around_the_whole_model(crew):
    check(crew, in_one_checkpoint)


def test_batch_norm_in_bf16_keeps_its_statistics_in_fp32():
    x, weights = 50 + torch.arange(512.0).square().sin().view(8, 2, 32), torch.arange(32.0).cos()

    def results(norm, x):
        (y := norm(x.requires_grad_())).mul(weights).sum().backward()
        return y, x.grad

    def script(_):
        with sw.distribute(model := nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(1, 1))) as run:
            return [run.gather(each).float() for each in results(model[0], run.split(x.bfloat16()))]

    expected = results(nn.BatchNorm1d(2, affine=False), x.bfloat16().float())
    for found in on_threads(script):
        torch.testing.assert_close(found, list(expected), rtol=2**-7, atol=2**-7)


class Filling(nn.Module):
    """Takes a dict and a list, and writes its results into them."""

    def __init__(self):
        super().__init__()
        self.layer, self.cell = nn.Linear(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, features, log, state, scale):
        features["hidden"] = self.cell(self.layer(features.pop("x"))[:, None], state)[1] * scale
        log.append(features["hidden"].squeeze().clone())
        return self.layer.weight.norm()


def fill_arguments(world):
    model = Filling()
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer)
    for step in range(len(ROWS)):
        x = run.split(batch_at(step)) if world.strategy else batch_at(step)
        features, log = {"x": x}, []
        penalty = model(features, log, torch.randn(1, len(x), WIDTH), model(copy.copy(features), [], None, 1))
        assert (list(features), len(log)) == (["hidden"], 1)
        (features["hidden"].std() + log[0].square().sum() / 50 + penalty).backward()
        world.step(optimizer)
        optimizer.zero_grad()


@pytest.mark.slow
@on(["gloo"], [3])
def test_results_left_in_arguments_are_global_too(crew):
    ways = check(crew, fill_arguments)
    assert [way for name, way in ways if name == "the model"][:2] == ["local"] * 2


class Pooling(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.layer, self.longest = nn.Linear(1, 2), longest

    def forward(self, x, lengths):
        return self.layer(x[:, : self.longest(x, lengths), None]).mean(1)


def by_packing(x, lengths):
    return pad_packed_sequence(pack_padded_sequence(x, lengths, True, False), True)[0].shape[1]


LONGEST = {
    "max": lambda x, lengths: lengths.max(),
    "sort": lambda x, lengths: lengths.sort().values[-1].item(),
    "unique": lambda x, lengths: lengths.unique()[-1].item(),
    "tolist": lambda x, lengths: max(lengths.tolist()),
    "packing": by_packing,
}


@pytest.mark.parametrize("way", LONGEST)
def test_the_longest_length_is_the_batch_s_even_if_at_first_every_rank_has_it(way):
    def results(start=contextlib.nullcontext):
        torch.manual_seed(0)
        model, x = Pooling(LONGEST[way]), torch.randn(4, WIDTH)
        with start(model) as run:
            batches = [(x, torch.tensor(lengths)) for lengths in ([4, 4, 4, 4], [4, 2, 2, 1])]
            return [
                run.gather(model(*run.split(each))) if run is not model else model(*each) for each in batches
            ]

    for found in on_threads(lambda _: results(start=sw.distribute)):
        torch.testing.assert_close(found, results())


class Masking(nn.Linear):
    def forward(self, x, lengths):
        mask = torch.tensor([[at < lengths[row] for at in range(WIDTH)] for row in range(len(x))])
        return super().forward(x * mask)


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_list_with_an_entry_for_each_row_is_read_by_the_batch_s_positions(kind):
    def results(start=contextlib.nullcontext):
        torch.manual_seed(0)
        model, x = Masking(WIDTH, 2), torch.randn(6, WIDTH)
        with start(model) as run:
            x = x if run is model else run.split(x)
            return [model(x, kind(each)).square().sum() for each in ([4] * 6, [4, 4, 3, 2, 1, 1])]

    for found in on_threads(lambda _: results(start=sw.distribute)):
        torch.testing.assert_close(found, results())


def test_dropout_on_a_tensor_without_rows_is_the_same_on_all_ranks():
    def script(_):
        model = Middle(lambda self, x: x)
        model.forward = lambda x: (model.before(x), F.dropout(model.table + 1))
        with sw.distribute(model) as run:
            return [model(run.split(batch_at(0)))[1].tolist() for _ in range(2)]

    first, second = on_threads(script)
    assert first == second


ACTIVATIONS = []


def appending(self, x, always=True):
    if always or self.is_late:
        ACTIVATIONS.append(x)
    return x


def collect(world):
    model = nn.Sequential(Middle(appending), Middle(LOCAL["layers"]))
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer)
    for step in range(4):
        if step == 2:
            model[1].before.register_forward_hook(lambda module, args, y: ACTIVATIONS.append(y))
        ACTIVATIONS.clear()
        y = model(run.split(batch_at(step)) if world.strategy else batch_at(step))
        torch.cat([y, *ACTIVATIONS]).std().backward()
        world.step(optimizer)


@on(["shm"], [2])
def test_activations_that_leave_by_a_list_or_a_hook_are_global_and_leave_once(crew):
    check(crew, collect)


def append_later(comm):
    with sw.distribute(model := Middle(functools.partial(appending, always=False))) as run:
        for step in range(LATE - 1):
            model(run.split(batch_at(step)))
        with pytest.raises(sw.UsageError, match=r"already stored a tensor outside.*batch='local'"):
            model(run.split(batch_at(0)))


@on(["shm"], [2])
def test_local_rows_that_leave_by_a_list_only_later_are_refused(crew):
    crew.run(append_later)


def gradients_for_the_caller(world):
    model = Middle(LOCAL["layers"])
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer)

    def loss_fn(model, x):
        weights = [model.before.weight, model.after.bias]
        gradients = torch.autograd.grad(model(x).std(), weights, create_graph=True)
        return sum(each.square().sum() for each in gradients)

    for step in range(2):
        world.note(
            "losses", run.backward(loss_fn, run.split(batch_at(step)) if world.strategy else batch_at(step))
        )
        world.step(optimizer)


@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_autograd_grad_gives_the_whole_batch_s_gradient_of_a_block_s_parameter(crew, strategy):
    check(crew, gradients_for_the_caller, strategy)


def gradients_after_a_plain_call(world):
    run = world.distribute(model := Middle(LOCAL["layers"]))
    loss = model(run.split(batch_at(0)) if world.strategy else batch_at(0)).std()
    model(batch_at(1))
    world.note("tensors", dict(enumerate(torch.autograd.grad(loss, [model.before.weight]))))


@on(["shm"], [2])
def test_autograd_grad_is_the_whole_batch_s_after_a_call_on_plain_tensors_too(crew):
    check(crew, gradients_after_a_plain_call, "ddp")


def adapt_and_train(world):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer)

    def loss_fn(model, x):
        weights = dict(model.named_parameters())
        gradients = torch.autograd.grad(model(x).std(), list(weights.values()), create_graph=True)
        adapted = {name: weights[name] - each for name, each in zip(weights, gradients, strict=True)}
        return torch.func.functional_call(model, adapted, x.sin()).square().mean()

    for step in range(2):
        world.note(
            "losses", run.backward(loss_fn, run.split(batch_at(step)) if world.strategy else batch_at(step))
        )
        world.step(optimizer)


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_a_block_may_be_given_weights_that_depend_on_the_batch(crew, strategy):
    check(crew, adapt_and_train, strategy)


def dropped(comm, wrap):
    """The gradient of a sum of dropped ones shows the mask that backward has used."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.5))
    nn.init.eye_(model[0].weight)
    with sw.distribute(model) as run, logged("eager.local_blocks") as records:
        found = []
        for _ in range(2):
            x = run.split(torch.ones(4, 64)).requires_grad_()
            y = checkpoint(model, x, use_reentrant=wrap == "reentrant") if wrap else model(x)
            y.sum().backward()
            torch.testing.assert_close(run.gather(x.grad), run.gather(y))
            found += run.gather(y).tolist()
        assert {way for _, way in ways_of(records)} == {"local"}
        return found, torch.rand(()).item()


@on(["shm"], [2])
@pytest.mark.parametrize("wrap", [None, "reentrant", "not reentrant"])
def test_each_rank_draws_its_own_masks_and_the_script_s_generator_stays_shared(crew, wrap):
    first, second = crew.run(dropped, wrap)
    assert first == second
    assert len(set(map(tuple, first[0]))) == 8
    assert 0.8 < torch.tensor(first[0]).mean() < 1.2


def test_a_block_that_only_reshapes_by_the_rows_is_not_verified_for_each_number_of_them():
    def script(_):
        model = Middle(lambda self, x: x.view(x.shape[0] * 2, -1).tanh().view(x.size(0), -1))
        with sw.distribute(model) as run:
            for rows in (4, 6, 9):
                model(run.split(torch.ones(rows, WIDTH)))

    with logged("eager.local_blocks") as records:
        on_threads(script)
    assert ways_of(records) == [("the model", "local")] * 2


def steady_step(comm, build, rows=4):
    case = build()
    with sw.distribute(case.model, strategy="ddp") as run:
        for seed in range(3):
            with logged("engine.batch_group") as gathers, logged("eager.local_blocks") as verified:
                case.loss_fn(case.model, run.split(case.batch(size=rows, seed=seed))).backward()
    return [record.args[1] for record in gathers], ways_of(verified)


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize(
    ("build", "largest"),
    [(zoo.gpt2, 0), (zoo.vit, 0), (zoo.resnet, 0), (balanced_mixtral, 0), (clip, 4 * 8 * 4)],
    ids=["gpt2", "vit", "resnet", "mixtral", "clip"],
)
def test_a_steady_step_verifies_nothing_again_and_gathers_no_activation(crew, build, largest):
    gathered, verified = crew.run(steady_step, build)[0]
    assert (max(gathered, default=0), verified) == (largest, [])


@pytest.mark.slow
@on(["shm"], [2])
def test_clip_gathers_only_one_tower_s_embeddings(crew):
    """Of a product's operands the smaller is gathered, so there must be more rows than features."""
    assert crew.run(steady_step, clip, 12)[0][0] == [12 * 8 * 4] * 2


def resumed_with_dropout(comm, folder, stop, recompute):
    case = zoo.gpt2(dropout=True)
    optimizer = sgd(case.model.parameters())
    torch.manual_seed(0)
    with (
        sw.distribute(case.model, optimizer, recompute=recompute) as run,
        logged("eager.local_blocks") as records,
    ):
        start = (run.load(folder, missing_ok=True) or {"step": 0})["step"]
        for step in range(start, stop):
            run.backward(case.loss_fn, run.split(case.batch(size=5, seed=step)))
            optimizer.step()
            optimizer.zero_grad()
        run.save(folder, {"step": stop})
        assert {way for name, way in ways_of(records) if name == "transformer"} == {"local"}
        return run.full_state_dict()


@pytest.mark.sampled
@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_with_dropout_are_local_and_resume_bit_for_bit(crew, tmp_path, recompute):
    unbroken = crew.run(resumed_with_dropout, tmp_path / "unbroken", 3, recompute)
    crew.run(resumed_with_dropout, tmp_path / "broken", 2, recompute)
    resumed = crew.run(resumed_with_dropout, tmp_path / "broken", 3, recompute)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_ranks_that_call_different_modules_are_told():
    def script(comm):
        with sw.distribute(Middle(LOCAL["layers"]), strategy="ddp") as run:
            x = run.split(batch_at(0))
            with pytest.raises(sw.CollectiveMismatch, match="batch='local'"):
                run.backward(lambda model, x: F.mse_loss(model.experts[comm.rank](x), x), x)

    on_threads(script)


def test_a_module_whose_hash_changes_is_verified_once(caplog):
    """That of a torchmetrics metric follows its state."""

    class Rehashed(nn.Sequential):
        version = 0

        def __hash__(self):
            return hash((id(self), self.version))

    def script(_):
        model = Rehashed(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        with sw.distribute(model) as run:
            for version in range(1, 4):
                model.version = version
                model(run.split(torch.ones(4, WIDTH)))

    with caplog.at_level(logging.DEBUG, "shardwise.eager.local_blocks"):
        on_threads(script)
    assert caplog.messages == ["the model runs on local rows"] * 2
