"""Finds a model's BatchNorms. On global tensors they need nothing more to have one device's statistics."""

import types
from typing import Any, cast

from torch import Tensor, nn

from shardwise._torch.autograd import BatchNorm
from shardwise._utils.wrap_forward import Forward
from shardwise.engine.batch_group import BatchGroup
from shardwise.engine.batch_tensor import from_local, to_local
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec


def find_norms(model: nn.Module) -> dict[nn.Module, str]:
    return {
        module: name or "the model" for name, module in model.named_modules() if isinstance(module, BatchNorm)
    }


def takes_statistics(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None


def make_plain(norm: nn.Module) -> None:
    """Takes away a SyncBatchNorm's own exchange, which needs a GPU, and every rank to have rows."""
    if type(norm).forward is nn.SyncBatchNorm.forward:
        vars(norm)["forward"] = types.MethodType(BatchNorm.forward, norm)


def on_joined_rows(
    group: BatchGroup, norm: Any, name: str, forward: Forward, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Gives a norm the statistics of all the ranks' rows, where each rank has its own as a plain tensor.

    A plain tensor that is the same on all ranks, such as one made from noise, has all the rows already.
    It is joined too if it takes a gradient, since that may differ between the ranks even so.
    """
    wide = x.detach().float()
    notes = group.exchange([name, x.shape, repr([wide.sum().item(), wide.norm().item()])])
    if others := {note[0] if isinstance(note, list) else "none" for note in notes} - {name}:
        raise UsageError(
            f"One rank came to {name}, and another to {min(others)}. BatchNorm with global statistics needs "
            "the ranks to take one path through the model. Use batch_norm='local'."
        )
    is_whole = all(note == notes[0] for note in notes)
    if is_whole and not x.requires_grad:
        return cast(Tensor, forward(x, *args, **kwargs))
    shapes = [shape for _, shape, _ in notes]
    if len({tuple(shape[1:]) for shape in shapes}) > 1:  # As when each rank pads its own rows.
        rows = x.movedim(1, -1)
        flat = on_joined_rows(
            group, norm, name, forward, rows.reshape(-1, x.shape[1], *[1] * (x.ndim - 2)), *args, **kwargs
        )
        return flat.view(rows.shape).movedim(-1, 1).contiguous()
    spec = ShardSpec(tuple(shape[0] for shape in shapes))
    y = to_local(forward(from_local(x, spec, group), *args, **kwargs), spec, group)
    if is_whole and norm.training and norm.running_var is not None and x.numel() > x.shape[1]:
        _count_rows_once(norm, wide.transpose(0, 1).flatten(1), group.parts)
    return y


def _count_rows_once(norm: Any, channels: Tensor, copies: int) -> None:
    """Corrects the running variance, which was made unbiased for so many copies of the rows."""
    count, momentum = channels.shape[1], norm.momentum
    excess = count / (count - 1) - copies * count / (copies * count - 1)
    weight = 1 / norm.num_batches_tracked if momentum is None else momentum
    norm.running_var.data.add_(weight * excess * channels.var(1, correction=0))
