"""Measures one rank's device: its peaks, and how far each family of kernels falls short of them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.comm.communicator import Communicator
from shardwise.cost.cluster import Peaks, Processor
from shardwise.graph.trace.capture import capture
from shardwise.rules.decomposition import decompose
from shardwise.tools.calibrate.timing import (
    Stopwatch,
    Task,
    TimedGraph,
    Times,
    fit_processor,
    in_rounds,
    significant,
)

# --- Probes: small training steps that together run every family of kernels, on fat and on thin shapes ---

# Tracing patches torch for the whole process, and ranks may be threads.
_TRACING = threading.Lock()
_LARGEST_SCALE = 32


class _Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def _attend(x: Tensor, causal: bool = False) -> Tensor:
    heads = x.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
    query, key, value = heads.unbind()
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal).transpose(1, 2).flatten(2)


def _pointwise(x: Tensor) -> Tensor:
    x = F.gelu(x) * F.silu(x) + x.tanh()
    x = x - x.amax(-1, keepdim=True).detach()
    return (x - x.exp().sum(-1, keepdim=True).log()).log_softmax(-1)


def _block(width: int) -> list[nn.Module]:
    return [
        nn.RMSNorm(width),
        nn.Linear(width, 3 * width),
        _Apply(lambda x: _attend(x, causal=True)),
        nn.LayerNorm(width),
        nn.Linear(width, width),
        nn.GELU(),
    ]


def _convolution(channels: int, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, channels, 3, padding=1, groups=groups), nn.BatchNorm2d(channels), nn.ReLU()]


def _layers(scale: int) -> Iterator[tuple[list[nn.Module], tuple[int, ...]]]:
    """Each probe's layers and the shape of its input."""
    yield [nn.Linear(1024, 2048)], (512 * scale, 1024)
    yield [nn.Linear(2048, 8192)], (8, 2048)
    yield [nn.Linear(768, 4096)], (64, 768)
    yield _block(512) + _block(512), (scale, 64, 512)
    yield [_Apply(_attend)], (2 * scale, 256, 3 * 512)
    yield _convolution(64), (4 * scale, 64, 56, 56)
    yield _convolution(256), (4 * scale, 256, 14, 14)
    yield _convolution(512), (2, 512, 4, 4)
    yield [*_convolution(96, groups=96), nn.MaxPool2d(3, 2, 1)], (2 * scale, 96, 56, 56)
    yield [nn.Conv2d(192, 192, 7, padding=3, groups=192)], (2 * scale, 192, 14, 14)
    yield [_Apply(_pointwise)], (128 * scale, 16384)
    yield [nn.Dropout(0.1)], (512 * scale, 1024)


def probe_graphs(device: torch.device, dtype: torch.dtype) -> list[TimedGraph]:
    graphs = []
    with _TRACING:
        for layers, shape in _layers(_scale(device)):
            model = nn.Sequential(*layers).to(device, dtype)
            batch = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
            step, _ = decompose(capture(_loss, model, batch, device=device))
            graphs.append(TimedGraph(step.graph, step.arguments(model, batch, seed=0)))
    return graphs


def _scale(device: torch.device) -> int:
    """A GPU needs many times the rows before its kernels outlast their launches. It gets one for each GiB."""
    if device.type != "cuda":
        return 1
    return min(_LARGEST_SCALE, int(torch.cuda.get_device_properties(device).total_memory) >> 30)


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    loss: Tensor = model(batch).square().sum()
    return loss


# --- Measuring the device ---

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_LARGEST_SIDE = 8192
_LONG_ENOUGH = 0.004  # seconds of one product
_STREAMED = {"cpu": 8 << 20, "cuda": 64 << 20}  # elements in each of four tensors: more than a cache holds


class DeviceProbe:
    """`tasks` are to be timed with `in_rounds`, and `processor` reads the result."""

    def __init__(self, comm: Communicator) -> None:
        self._overlaps = comm.device.type == "cuda"
        self._peaks = Peaks(*(_peak(comm, dtype) for dtype in _DTYPES))
        self._graphs = probe_graphs(comm.device, torch.float32)
        # Where bf16 is only emulated, its probes would take minutes, and nobody trains in it.
        self._has_half = self._peaks.bf16 > self._peaks.fp32 / 2
        if self._has_half:
            self._graphs += probe_graphs(comm.device, torch.bfloat16)
        stream, self._streamed = _stream(comm.device)
        self.tasks: list[Task] = [stream, *self._graphs]

    def processor(self, times: Sequence[Times]) -> Processor:
        streaming, *rounds = times
        bandwidth = significant(self._streamed / np.median(streaming.sum(axis=1)))
        timed = zip(self._graphs, rounds, strict=True)
        samples = [sample for graph, each in timed for sample in graph.samples(each)]
        found = fit_processor(Processor(self._peaks, bandwidth, launch=0.0, overlaps=self._overlaps), samples)
        return found if self._has_half else replace(found, half=found.full)


def measure_processor(comm: Communicator, seconds: float) -> tuple[Processor, float]:
    """The device, and by what fraction its speed varied between rounds. It times for about `seconds`."""
    probe = DeviceProbe(comm)
    times = in_rounds(comm, probe.tasks, seconds)
    totals = np.hstack(times).sum(axis=1)
    return probe.processor(times), float(totals.std() / totals.mean())


def _peak(comm: Communicator, dtype: torch.dtype) -> float:
    """Rates differ a millionfold between devices and types, so the matrices grow until they take a while."""
    side = 64
    while side < _LARGEST_SIDE and _product_seconds(comm, dtype, side, 0.0) < _LONG_ENOUGH:
        side *= 2
    return significant(2 * side**3 / _product_seconds(comm, dtype, side, 0.15))


def _product_seconds(comm: Communicator, dtype: torch.dtype, side: int, seconds: float) -> float:
    left, right = torch.rand(2, side, side, device=comm.device, dtype=dtype)
    (times,) = in_rounds(comm, [lambda stopwatch: stopwatch.time(torch.mm, left, right.T)], seconds)
    return float(np.median(times))


def _stream(device: torch.device) -> tuple[Task, int]:
    """Accumulates a gradient and steps an optimizer. Returns that task, and the bytes that it moves."""
    weight = torch.rand(_STREAMED[device.type], device=device)
    gradient = weight.grad = torch.rand_like(weight)
    more, optimizer = torch.rand_like(weight), torch.optim.AdamW([weight], fused=True)

    def task(stopwatch: Stopwatch) -> None:
        stopwatch.time(gradient.add_, more)  # reads two tensors and writes one
        stopwatch.time(optimizer.step)  # reads four and writes three

    return task, 10 * weight.nbytes
