"""Each policy's algorithm in one plain process, and the same training on real ranks."""

import copy
import math
import zlib
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise.layout import ShardSpec

ROWS = [6, 5, 7, 1, 6, 6, 4]
"""Of each step's global batch. Most do not divide evenly, and one leaves ranks without any."""


class Net(nn.Module):
    """Matrices that are worth compressing, with sizes that divide by nothing, and some that are not."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(5, 67), nn.Tanh(), nn.Linear(67, 61), nn.Tanh(), nn.Linear(61, 43), nn.Linear(43, 3)
        )
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.layers(x) * self.temperature


def build(model=Net):
    torch.manual_seed(0)
    return model()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.003, eps=1e-3)


def loss_fn(model, batch):
    return F.mse_loss(model(batch[:, :5]), batch[:, 5:])


def batch(step):
    return torch.randn(ROWS[step % len(ROWS)], 8, generator=torch.Generator().manual_seed(step))


def part(step, index, parts):
    return batch(step).tensor_split(parts)[index]


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def weights(run):
    return flat(run.full_state_dict().values())


def assert_near(actual, expected, tolerance=1e-4):
    """Relative to how far training has moved the weights."""
    moved = (expected - flat(build().state_dict().values())).norm()
    assert (actual - expected).norm() <= tolerance * moved


def assert_identical(results):
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def start(sync, strategy="ddp", optimizer=sgd, model=Net, **options):
    model = build(model)
    optimizer = optimizer(model.parameters())
    if sync:  # The simulations compress the term of each rank's own rows.
        options = {"batch": "local"} | options
    return model, optimizer, sw.distribute(model, optimizer, strategy, sync=sync, timeout=60, **options)


def take_steps(run, optimizer, steps, clip=None, shards=1):
    """A replica's rows are dealt again among its `shards`."""
    losses = []
    for step in steps:
        rows = part(step, run.rank // shards, run.world_size // shards).tensor_split(shards)[
            run.rank % shards
        ]
        losses.append(run.backward(loss_fn, rows).item())
        if clip:
            run.clip_grad_norm(clip)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def train(comm, sync, strategy="ddp", optimizer=sgd, steps=7, clip=None, shards=1, **options):
    _, optimizer, run = start(sync, strategy, optimizer, **options)
    with run:
        take_steps(run, optimizer, range(steps), clip, shards)
        return weights(run)


def gradient(model, rows, total):
    """The rows' term in the gradient of a mean over `total` rows."""
    if not len(rows):
        return [torch.zeros_like(parameter) for parameter in model.parameters()]
    return torch.autograd.grad(loss_fn(model, rows) * (len(rows) / total), model.parameters())


def synchronous(ranks=1, summed=None, optimizer=sgd, steps=7, clip=None, shards=1):
    """`summed(step, name, terms)` stands for the sum of the replicas' terms of a gradient."""
    model = build()
    optimizer = optimizer(model.parameters())
    for step in range(steps):
        pieces = [piece for rows in batch(step).tensor_split(ranks) for piece in rows.tensor_split(shards)]
        gradients = zip(*(gradient(model, piece, len(batch(step))) for piece in pieces), strict=True)
        for (name, parameter), everyones in zip(model.named_parameters(), gradients, strict=True):
            terms = [sum(everyones[at : at + shards]) for at in range(0, len(pieces), shards)]
            parameter.grad = summed(step, name, terms) if summed else sum(terms)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return flat(model.state_dict().values())


def with_feedback(method, warmup=0, shards=1):
    """`method(name, errors)` returns the sum, and takes what it sent out of each rank's error."""
    errors = defaultdict(float)

    def summed(step, name, terms):
        if step < warmup or not terms[0].ndim:
            return sum(terms)
        errors[name] = errors[name] + torch.stack(terms)
        dim = ShardSpec.for_parameter(terms[0].shape, shards).dim
        pieces = [piece.contiguous() for piece in errors[name].chunk(shards, dim + 1)]
        total = torch.cat([method((name, index), piece) for index, piece in enumerate(pieces)], dim)
        errors[name] = torch.cat(pieces, dim + 1)
        return total

    return summed


def exactly(errors):
    total = errors.sum(0)
    errors.zero_()
    return total


def to_bf16(values):
    return values.bfloat16().float()


def to_int8(values):
    scales = [block.abs().max().clamp(min=1e-30) / 127 for block in values.split(128)]
    return torch.cat([(block / s).round() * s for block, s in zip(values.split(128), scales, strict=True)])


def rounding(rounded, least=0, scatters=False):
    """Each rank adds up one piece, and rounds the sum again unless only it needs that."""

    def method(_, errors):
        ranks, total = len(errors), []
        if errors[0].numel() <= least * ranks:
            return exactly(errors)
        dim = ShardSpec.for_parameter(errors.shape[1:], ranks).dim if scatters else 0
        split = errors.movedim(dim + 1, 1) if scatters else errors.flatten(1)
        for owner, pieces in enumerate(split.chunk(ranks, dim=1)):
            sent = torch.stack([rounded(piece.flatten()) for piece in pieces])
            total.append(sum(sent) if scatters else rounded(sum(sent)))
            pieces -= sent.view(pieces.shape)
            pieces[owner] += (sum(sent) - total[-1]).view(pieces[owner].shape)
        return torch.cat(total).view(split.shape[1:]).movedim(0, dim).reshape(errors.shape[1:])

    return method


def topk(ratio):
    def method(_, errors):
        if errors[0].numel() < 1024:
            return exactly(errors)
        sizes = errors.abs().flatten(1)
        chosen = sizes >= sizes.topk(math.ceil(ratio * sizes.shape[1])).values[:, -1:]
        sent = to_bf16(errors) * chosen.view(errors.shape)
        errors -= sent
        return sent.sum(0)

    return method


def powersgd(rank, least):
    guesses, in_int8 = {}, rounding(to_int8)

    def method(key, errors):
        if errors.ndim < 3 or errors[0].numel() <= least * len(errors):
            return exactly(errors)
        generator = torch.Generator().manual_seed(zlib.crc32(key[0].encode()))
        guess = guesses.get(key, torch.randn(rank, errors.shape[2], generator=generator))
        left = torch.linalg.qr(in_int8(key, torch.stack([guess @ error.T for error in errors])).T).Q
        owed = torch.stack([left.T @ error for error in errors])
        right = in_int8(key, unsent := owed.clone())
        for error, sent in zip(errors, owed - unsent, strict=True):
            error.addmm_(left, sent, alpha=-1)
        guesses[key] = torch.linalg.qr(right.T).Q.T.contiguous()
        return left @ right

    return method


class Replicas:
    """Copies of the model that each step on their own rows."""

    def __init__(self, count, optimizer, clip=None):
        self.models = [copy.deepcopy(build()) for _ in range(count)]
        self._optimizers, self._clip = [optimizer(model.parameters()) for model in self.models], clip

    @property
    def weights(self):
        return torch.stack([flat(model.parameters()) for model in self.models])

    @weights.setter
    def weights(self, values):
        for model, row in zip(self.models, values.expand(len(self.models), -1), strict=True):
            nn.utils.vector_to_parameters(row.clone(), model.parameters())

    def step(self, step, together=False):
        """Returns each one's number of rows."""
        parts = [batch(step)] * len(self.models) if together else batch(step).tensor_split(len(self.models))
        for model, optimizer, rows in zip(self.models, self._optimizers, parts, strict=True):
            optimizer.zero_grad()
            if len(rows):
                loss_fn(model, rows).backward()
                nn.utils.clip_grad_norm_(model.parameters(), self._clip or math.inf)
            optimizer.step()
        return torch.tensor([float(len(rows)) for rows in parts])


def local_sgd(count, every, optimizer=sgd, steps=7, clip=None, warmup=0, lr=1.0, momentum=0.0):
    replicas, work = Replicas(count, optimizer, clip), 0
    for step in range(warmup):
        replicas.step(step, together=True)
    common = replicas.weights[0]
    outer = torch.optim.SGD([common], lr, momentum, nesterov=momentum > 0)
    for step in range(warmup, steps):
        work = work + replicas.step(step)
        if (step + 1 - warmup) % every == 0 or step == steps - 1:
            common.grad = (work / work.sum()) @ (common - replicas.weights)
            outer.step()
            replicas.weights, work = common, 0
    return common


def async_sgd(count, staleness, optimizer=sgd, steps=7, clip=None):
    replicas, pending = Replicas(count, optimizer, clip), []
    for step in range(steps):
        before, work = replicas.weights, replicas.step(step)
        pending.append((replicas.weights - before, work / work.sum()))
        while len(pending) > (staleness if step < steps - 1 else 0):
            updates, shares = pending.pop(0)
            replicas.weights = replicas.weights - updates + shares @ updates
    return replicas.weights[0]
