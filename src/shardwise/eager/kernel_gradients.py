"""Tests whether the backward pass of a module with a custom kernel treats each row alone.

The module runs forward and backward on a rank's rows, on other rows, and on both together. The gradients of
the rows must then lie side by side, and those of the parameters must add up. A local block's are multiplied
by the number of ranks, so a last run is given far larger ones, which reach a clamp that small ones miss. No
`.grad` is touched.
"""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise._torch.tree import Path
from shardwise._utils.references import is_scripts_own, referents
from shardwise.eager.call_tracers import Stopped
from shardwise.eager.module_call import Layouts, RowChange

_LOADS_OF_NAMES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")
_METHODS = ("LOAD_METHOD", "LOAD_ATTR")
_CHANGING = ("append", "appendleft", "extend", "insert", "update", "setdefault", "pop", "popleft", "clear")
_SAMPLED_ENTRIES = 1024
_OTHERS, _TOGETHER, _LARGE = 3.0, 2.0, 1024.0
"""What the gradients of the other rows, of both together, and of the last run are multiplied by."""


class Gradients(NamedTuple):
    rows: list[tuple[Tensor, int]]
    """Those of the arguments, each with the dimension of its rows."""
    shared: dict[Any, Tensor]
    """Some entries of those of the parameters."""


def _other_rows(rows: Tensor, dim: int) -> Tensor:
    return rows * 2 if rows.is_floating_point() else rows.clone()


def _both(rows: Tensor, dim: int) -> Tensor:
    return torch.cat([rows, _other_rows(rows, dim)], dim)


RUNS: tuple[tuple[RowChange, tuple[float, ...]], ...] = (
    (lambda rows, _: rows.clone(), (1.0,)),
    (_other_rows, (_OTHERS,)),
    (_both, (_TOGETHER, _TOGETHER * _OTHERS)),
    (lambda rows, _: rows.clone(), (_LARGE,)),
)
"""The rows of each run, and the factor of the gradient for each part of them."""


class BackwardRun:
    """One of `RUNS`. Its forward pass is made inside `saving()`, on the rows that `leaves` gives."""

    def __init__(self, change: RowChange, factors: Sequence[float]) -> None:
        self._change, self._factors = change, factors
        self._leaves: list[tuple[Tensor, int]] = []
        self._first_node = autograd.next_node_number()
        self._knows_flags = torch.is_grad_enabled()
        """If not, any real argument may need a gradient in a later call."""

    def leaves(self, rows: Tensor, dim: int) -> Tensor:
        changed = self._change(rows.detach(), dim)
        if rows.requires_grad if self._knows_flags else rows.is_floating_point():
            self._leaves.append((changed.requires_grad_(), dim))
        return changed.clone()

    def saving(self) -> contextlib.AbstractContextManager[object]:
        """A checkpoint around the module would run its whole function again."""
        if not autograd.in_checkpoint():
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)

    def gradients(self, outputs: dict[Path, Tensor], layouts: Layouts) -> Gradients:
        seeds = {
            each: self._seed(each, layout.dim)
            for path, each in outputs.items()
            if each.requires_grad and (layout := layouts.get(path))
        }
        shared: dict[Any, Tensor] = {}
        with contextlib.ExitStack() as hooks, torch.autograd.set_multithreading_enabled(False):
            ends = self._hook_ends([each.grad_fn for each in seeds], hooks, shared)
            rows = [leaf for leaf, _ in self._leaves]
            if not (seeds and (rows or ends)):
                return Gradients([], {})
            found = torch.autograd.grad(list(seeds), [*rows, *ends], list(seeds.values()), allow_unused=True)
        pairs = zip(found, self._leaves, strict=False)
        return Gradients([(each, dim) for each, (_, dim) in pairs if each is not None], shared)

    def _seed(self, output: Tensor, dim: int) -> Tensor:
        """The gradient that it is given, which needs no generator."""
        like = output.chunk(len(self._factors), dim)[0]
        noise = torch.arange(like.numel(), device=like.device).remainder(1009).square().float().sin()
        return torch.cat([noise.view(like.shape) * each for each in self._factors], dim).to(output.dtype)

    def _hook_ends(
        self, nodes: list[Any], hooks: contextlib.ExitStack, shared: dict[Any, Tensor]
    ) -> list[Any]:
        """The edges to the parameters. Each gradient is sampled and dropped before it gets there."""
        own = {id(leaf) for leaf, _ in self._leaves}
        ends, seen = {}, set(nodes)
        for node in nodes:
            if _keeps_state(node):
                raise Stopped
            places = {}
            for at, (earlier, _) in enumerate(node.next_functions):
                if (leaf := getattr(earlier, "variable", None)) is not None and id(leaf) not in own:
                    ends[id(leaf)], places[at] = leaf, id(leaf)
                elif (
                    earlier
                    and leaf is None
                    and earlier not in seen
                    and autograd.node_number(earlier) >= self._first_node
                ):
                    seen.add(earlier)
                    nodes.append(earlier)
            if places:
                hooks.enter_context(node.register_hook(functools.partial(_sample, places, shared)))
        return list(ends.values())


def _keeps_state(node: Any) -> bool:
    """Whether its `backward` may keep a count or a statistic, which a rank's own rows would change."""
    if not inspect.isfunction(backward := autograd.custom_backward(node)):
        return False
    if backward.__module__.startswith("shardwise."):
        return False
    functions = [backward]
    for function in functions:
        if _writes_outside(function.__code__, is_backward=function is backward):
            return True
        functions += (
            each
            for each in referents(function)
            if inspect.isfunction(each) and is_scripts_own(each) and each not in functions
        )
    return False


def _writes_outside(code: CodeType, *, is_backward: bool) -> bool:
    """Its local variables last for only one call, and so do the attributes of a `backward`'s context."""
    context = code.co_varnames[0] if code.co_argcount else None
    instructions = list(dis.get_instructions(code))
    roots = {_start_of(each): each for each in reversed(instructions) if each.opname in _LOADS_OF_NAMES}
    for before, each in itertools.pairwise(instructions):
        is_on_context = is_backward and (before.opname, before.argval) == ("LOAD_FAST", context)
        if each.opname == "STORE_SUBSCR" and (root := roots.get(_start_of(each))):
            is_outside = root.opname != "LOAD_FAST" or (is_backward and root.argval == context)
        elif each.opname in _METHODS:
            is_outside = each.argval in _CHANGING and before.opname != "LOAD_FAST"
        else:
            is_outside = (
                each.opname == "STORE_GLOBAL"
                or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
                or (each.opname == "STORE_ATTR" and not is_on_context)
            )
        if is_outside:
            return True
    return False


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    """In the source. An assignment to `a.b[c]` starts where `a` does."""
    return (where := instruction.positions) and (where.lineno, where.col_offset)


def _sample(places: dict[int, int], shared: dict[Any, Tensor], gradients: Any, _: Any) -> tuple[Any, ...]:
    for at, key in places.items():
        if type(gradient := gradients[at]) is Tensor:
            entries = gradient.to_dense().flatten()
            shared[key] = shared.get(key, 0) + entries[:: len(entries) // _SAMPLED_ENTRIES | 1]
    return tuple(None if at in places else each for at, each in enumerate(gradients))


def expected_and_found(
    own: Gradients, others: Gradients, both: Gradients, large: Gradients
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """The parameters' are joined, since one whose gradient is zero has only rounding errors."""
    pairs = zip(own.rows, others.rows, strict=False)
    expected = [torch.cat([one, other], dim) * _TOGETHER for (one, dim), (other, _) in pairs]
    found = [each for each, _ in both.rows]
    if both.shared:
        sums = [
            each * 0 + own.shared.get(key, 0) + others.shared.get(key, 0) for key, each in both.shared.items()
        ]
        expected.append(torch.cat(sums) * _TOGETHER)
        found.append(torch.cat(list(both.shared.values())))
    yield expected, found
    if all(each.isfinite().all() for each in _all_of(large)):  # They may have overflowed in fp16.
        yield [each * _LARGE for each in _all_of(own)], _all_of(large)


def _all_of(gradients: Gradients) -> list[Tensor]:
    shared = [torch.cat(list(gradients.shared.values()))] if gradients.shared else []
    return [each for each, _ in gradients.rows] + shared
