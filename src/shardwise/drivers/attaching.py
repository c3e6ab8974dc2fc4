"""Connects whole tensors to the sharded parameter that they stand for, which then gets their gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import NO_TORCH_FUNCTION, is_sole_user
from shardwise.store.share import Share


class Lent(Tensor):
    """An ordinary tensor, except that a write through `.data` is seen by the Store like any other."""

    __torch_function__ = NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value.detach())


def attach(source: Tensor, whole: Tensor) -> Tensor:
    """`whole`, with its gradient flowing to `source`."""
    attached: Tensor = _Attach.apply(source, whole) if source.requires_grad else whole.detach()  # type: ignore[no-untyped-call]
    attached.__class__ = Lent
    return attached


def tied_embeddings(share: Share) -> list[nn.Embedding]:
    """The embeddings whose gradient is best taken as rows, to be added to the one from a tied head.

    Autograd would build a second dense gradient, nearly all zeros, and add the two into a third. With a
    large vocabulary those buffers are a rank's peak.
    """
    homes = [home for home, _ in share.homes]
    tables = [home for home in homes if isinstance(home, nn.Embedding)]
    plain = not any(table.sparse or table.scale_grad_by_freq for table in tables)
    # On a GPU, adding rows is not deterministic.
    return tables if plain and len(tables) < len(homes) and share.leaf.is_cpu else []


def fork(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Two sources to `attach` to: one for dense gradients, and one for rows."""
    sources: tuple[Tensor, Tensor] = _Fork.apply(parameter)  # type: ignore[no-untyped-call]
    return sources


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, whole: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, None]:
        # A Linear's gradient is a view. Once cut loose from its base, it can be added to in place.
        return gradient if gradient is None or torch.is_grad_enabled() else gradient.detach(), None


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(torch.empty_strided(parameter.shape, (0, 0), dtype=parameter.dtype) for _ in range(2))

    @staticmethod
    def backward(ctx: Any, dense: Tensor | None, rows: Tensor | None) -> Tensor | None:
        if dense is None or rows is None:
            return dense if rows is None else rows.to_dense()
        ours = dense.is_contiguous() and is_sole_user(dense) and not torch.is_grad_enabled()
        return dense.add_(rows) if ours else dense + rows
