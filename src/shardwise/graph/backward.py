"""Runs backward under the tracer, and collects the gradients."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shardwise._torch import tracing
from shardwise._torch.hooks import gradient_hooks
from shardwise.graph.diagnosis import Untraceable
from shardwise.graph.record import Kind, Phase
from shardwise.graph.recorder import Recorder, Source


def differentiate(loss: Tensor, recorder: Recorder) -> dict[str, Tensor | None]:
    """The gradient of each input that requires one, or None where the loss does not depend on it.

    This calls `backward`, and takes each gradient just before it would be added to `.grad`.
    `autograd.grad` would skip a reentrant checkpoint, whose weights autograd cannot see.
    """
    if loss.numel() != 1 or not loss.is_floating_point():
        raise Untraceable(
            f"the loss is {loss.dtype} of shape {list(loss.shape)}, not one real number", "Return a mean loss"
        )
    if not loss.requires_grad:
        raise Untraceable(
            "the loss depends on no trainable parameter", "Unfreeze one, or keep the loss out of `no_grad`"
        )
    for leaf in _autograd_leaves(loss):
        recorder.faked(leaf)  # a custom function may owe a gradient to a tensor that it never read
    gradients: dict[str, Tensor | None] = {
        source.input.name: None for source in recorder.sources if source.input.requires_grad
    }

    def collect(source: Source, leaf: Tensor, arrived: tuple[Tensor | None, ...]) -> tuple[None, ...]:
        name = source.input.name
        for gradient in arrived:
            if gradient is not None:
                _check(source, leaf, gradient)
                earlier = gradients[name]
                gradients[name] = gradient if earlier is None else earlier + gradient
        return (None,) * len(arrived)

    # Autograd sits above the recorder, so it knows the real tensors that the step reached directly.
    leaves = [(source, source.fake) for source in recorder.sources]
    leaves += [(source, source.real) for source in recorder.reached.values() if source.real is not None]
    with ExitStack() as hooks:
        with tracing.untraced():
            nodes = [
                (get_gradient_edge(leaf).node, source, leaf) for source, leaf in leaves if leaf.requires_grad
            ]
        for node, source, leaf in nodes:
            hooks.enter_context(node.register_prehook(partial(collect, source, leaf)))
        recorder.phase = Phase.BACKWARD
        tracing.run_backward(loss)
    return gradients


def _autograd_leaves(loss: Tensor) -> Iterator[Tensor]:
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if not node.next_functions and hasattr(node, "variable"):
                yield node.variable


def _check(source: Source, leaf: Tensor, gradient: Tensor) -> None:
    name = source.input.name
    if gradient.is_sparse:
        raise Untraceable(f"the gradient of {name} is sparse", "Leave out `sparse=True`")
    if source.real is not None and not source.real.is_leaf and source.input.kind is not Kind.BATCH:
        raise Untraceable(
            f"a gradient flows into {name}, of shape {list(leaf.shape)}, which was computed before the step",
            "Compute it inside `loss_fn`, or detach it",
        )
    if leaf is source.real and source.input.kind is not Kind.OUTSIDE and gradient_hooks(leaf):
        raise Untraceable(
            f"{name} has a gradient hook and is read other than through the model",
            "Read it from the model that `loss_fn` is given",
        )
