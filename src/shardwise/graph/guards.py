"""Which batches a captured graph is right for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from shardwise.graph.labels import Unread
from shardwise.graph.tree import leaves


@dataclass(frozen=True)
class TensorGuard:
    """A tensor of the batch. Each size is a number, or the symbol of one that may vary."""

    shape: tuple[int | sympy.Expr, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class Guards:
    """What tracing saw of the batch, and the conditions on its symbolic sizes that it relied on."""

    leaves: Mapping[str, Any]
    conditions: tuple[sympy.Basic, ...]
    reads_labels: bool = False  # whether the step used any list of plain values
    # Evaluating the conditions takes milliseconds, and a run meets the same sizes again and again.
    _verdicts: dict[tuple[int, ...], str | None] = field(default_factory=dict, repr=False, compare=False)

    def objection(self, batch: Any) -> str | None:
        """Why the graph is not right for `batch`, or None if it is."""
        given = leaves(batch, "batch")
        if list(given) != list(self.leaves):  # in order, since the step may loop over them
            return f"it holds {', '.join(given)}, not {', '.join(self.leaves)}"
        sizes: dict[sympy.Expr, int] = {}
        for path, expected in self.leaves.items():
            value = given[path]
            if not isinstance(expected, TensorGuard):
                if not _same(value, expected):
                    return f"{path} is {value!r}, not {expected!r}"
            elif not isinstance(value, Tensor):
                return f"{path} is a {type(value).__name__}, not a tensor"
            elif value.dtype != expected.dtype:
                return f"{path} is {value.dtype}, not {expected.dtype}"
            elif value.requires_grad != expected.requires_grad:
                return f"{path} has requires_grad={value.requires_grad}"
            elif not _bind(value.shape, expected.shape, sizes):
                shape = ", ".join(str(size) if isinstance(size, int) else "any" for size in expected.shape)
                return f"{path} has shape {list(value.shape)}, not [{shape}]"
        key = tuple(sizes.values())
        if key not in self._verdicts:
            self._verdicts[key] = self._broken_condition(sizes)
        return self._verdicts[key]

    def symbols(self, batch: Any) -> dict[str, int]:
        """The value of each symbolic size, for a batch to which there is no objection."""
        sizes: dict[sympy.Expr, int] = {}
        for value, expected in zip(leaves(batch, "batch").values(), self.leaves.values(), strict=True):
            if isinstance(expected, TensorGuard):
                _bind(value.shape, expected.shape, sizes)
        return {str(symbol): size for symbol, size in sizes.items()}

    def _broken_condition(self, sizes: dict[sympy.Expr, int]) -> str | None:
        values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        for condition in self.conditions:
            if condition.xreplace(values) != sympy.true:
                found = ", ".join(str(sizes[symbol]) for symbol in sorted(condition.free_symbols, key=str))
                return f"the graph needs {self._spell(condition)}, but has {found}"
        return None

    def _spell(self, condition: sympy.Basic) -> str:
        names = {
            size: sympy.Symbol(f"{path}.shape[{dim}]")
            for path, guard in self.leaves.items()
            if isinstance(guard, TensorGuard)
            for dim, size in enumerate(guard.shape)
            if not isinstance(size, int)
        }
        with sympy.evaluate(False):
            return str(condition.xreplace(names))


def frozen(value: Any) -> Any:
    """A leaf that is no tensor, safe from the caller's refilling it."""
    return value.copy() if isinstance(value, np.ndarray | set | bytearray) else value


def _bind(shape: torch.Size, pattern: tuple[int | sympy.Expr, ...], sizes: dict[sympy.Expr, int]) -> bool:
    return len(shape) == len(pattern) and all(
        size == (expected if isinstance(expected, int) else sizes.setdefault(expected, size))
        for size, expected in zip(shape, pattern, strict=True)
    )


def _same(value: Any, expected: Any) -> bool:
    if isinstance(expected, Unread):
        return type(value) is expected.kind
    if type(value) is not type(expected):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype == expected.dtype and np.array_equal(value, expected)
    return value is expected or bool(value == expected)
