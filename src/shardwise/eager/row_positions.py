"""Notices a call that depends on where a row lies in the batch, as `x[:n]` and `x * weights[: len(x)]` do.

On local rows each rank would count from its own first. Comparing results does not show that while `n` is all
the rows or the weights are equal, as may be so at first. So this goes by how values are made.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.engine.batch_tensor import BatchTensor, shard_spec

_FILLS = frozenset(
    f"{prefix}{name}{suffix}"
    for name in ("zeros", "ones", "full", "empty")
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
)
_REPEATS = frozenset(("expand", "expand_as", "broadcast_to", "repeat", "tile", "repeat_interleave"))
_KEEPS_VALUES = frozenset(("getitem", "view", "reshape", "unsqueeze", "expand", "to", "long", "contiguous"))
_COMPARES = frozenset(("lt", "le", "gt", "ge", "eq", "ne"))
_CUTS = {"narrow": 1, "select": 1, "unbind": 1, "chunk": 2, "split": 2, "tensor_split": 2}
"""The place of each one's `dim` argument."""
_ALL = slice(None)


class RowCount(int):
    """A size that follows the number of rows. It reports any use that may choose a branch.

    Sums and products stay such sizes. Zero and one need no report, since a call's signature covers those.
    """

    _decisions: threading.Event

    @classmethod
    def of(cls, value: int, decisions: threading.Event) -> "RowCount":
        size = cls(value)
        size._decisions = decisions
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _followed(name: str) -> Callable[..., Any]:
    stock = getattr(int, name)

    def method(size: RowCount, *others: Any) -> Any:
        result, kind = stock(size, *others), name.strip("_")
        if type(result) is int and kind.removeprefix("r") in ("add", "sub", "mul"):
            return RowCount.of(result, size._decisions)
        is_alike = kind in ("eq", "ne") and type(others[0]) is RowCount
        if result is not NotImplemented and not is_alike and not (kind in _COMPARES and others[0] in (0, 1)):
            size._decisions.set()
        return result

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "divmod", "pow", "and", "rshift"):
    setattr(RowCount, f"__{_name}__", _followed(f"__{_name}__"))
    setattr(RowCount, f"__r{_name}__", _followed(f"__r{_name}__"))
for _name in (*_COMPARES, "hash", "float"):
    setattr(RowCount, f"__{_name}__", _followed(f"__{_name}__"))


class RowPositions:
    """Follows the sizes and the plain tensors of one run on global tensors."""

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self._lengths = {spec.length for spec in map(shard_spec, arguments) if spec}
        self.decisions = threading.Event()
        """Is set once Python may have branched on the number of rows."""
        self._uniform = WeakIdKeyDictionary()
        """Those whose rows are equal by the way that they were made, such as `zeros(len(x), width)`."""
        self._numbers = WeakIdKeyDictionary()
        """`arange(len(x))`, and views of it."""

    def followed_size(self, name: str, args: Any, size: Any) -> Any:
        """A global tensor's size, with a `RowCount` for the rows. Python makes `len` a plain number."""
        if name == "__len__" or (spec := shard_spec(args[0])) is None:
            self.decisions.set()
            return size
        if isinstance(size, torch.Size):
            own = RowCount.of(spec.length, self.decisions)
            return torch.Size([own if dim == spec.dim else each for dim, each in enumerate(size)])
        is_other = name == "size" and len(args) > 1 and args[1] % args[0].ndim != spec.dim
        return size if is_other else RowCount.of(size, self.decisions)

    def are_used_by(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a call picks rows by their positions."""
        if not (args and isinstance(args[0], Tensor)):
            return False
        if name in _COMPARES:
            return args[0] in self._numbers and not all(isinstance(each, Tensor) for each in args)
        if (spec := shard_spec(args[0])) is None:
            return False
        if name in _CUTS:
            dim = args[_CUTS[name]] if len(args) > _CUTS[name] else kwargs.get("dim", 0)
            return type(dim) is int and dim % args[0].ndim == spec.dim
        if name in ("getitem", "setitem"):
            index = _index_of(spec.dim, args[0].ndim, args[1])
        elif name.startswith(("index_", "scatter", "gather")):
            given = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
            dim, index = given.get("dim"), given.get("index")
            index = index if type(dim) is int and dim % args[0].ndim == spec.dim else _ALL
        else:
            return False
        if isinstance(index, Tensor):  # One that was computed from the rows is global.
            return not (isinstance(index, BatchTensor) or index.dtype == torch.bool or index in self._numbers)
        return not (isinstance(index, slice) and index == _ALL)

    def may_differ(self, tensor: Tensor) -> bool:
        """Whether it is plain, and seems to have an entry for each row that may be unlike the others."""
        if isinstance(tensor, BatchTensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return False
        dims = zip(tensor.shape[:2], tensor.stride(), strict=False)
        return any(stride and size in self._lengths for size, stride in dims) and tensor not in self._uniform

    def follow(self, name: str, args: Any, operands: list[Tensor], results: Iterable[Tensor]) -> None:
        if name == "setitem":
            index = _index_of(0, args[0].ndim, args[1])
            if not (isinstance(index, slice) and index == _ALL) or any(map(self.may_differ, operands)):
                self._uniform.pop(args[0], None)
            self._numbers.pop(args[0], None)
        has_source = name in _REPEATS or any(each in self._uniform for each in operands)
        is_uniform = name in _FILLS or (has_source and not any(map(self.may_differ, operands)))
        are_numbers = name in _KEEPS_VALUES and len(operands) == 1 and operands[0] in self._numbers
        for result in results:
            is_arange = name == "arange" and len(result) in self._lengths
            for table, belongs in ((self._uniform, is_uniform), (self._numbers, are_numbers or is_arange)):
                if belongs:
                    table[result] = None
                else:
                    table.pop(result, None)


def _index_of(dim: int, ndim: int, index: Any) -> Any:
    """The part of an index that applies to one dimension."""
    items = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    spread = [
        item
        for item in items
        for _ in range(item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1)
    ]
    if (at := next((at for at, each in enumerate(spread) if each is ...), None)) is not None:
        spread[at : at + 1] = [_ALL] * (ndim - len(spread) + 1)
    return spread[dim] if dim < len(spread) else _ALL
