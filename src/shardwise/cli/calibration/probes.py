"""Small training steps that between them run every family of kernels, on fat and on thin shapes."""

import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.cli.calibration.timing import TimedGraph
from shardwise.graph import capture
from shardwise.rules.decomposition import decompose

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


def probes(device: torch.device, dtype: torch.dtype) -> list[TimedGraph]:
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
