"""Reads a box of a tensor that is stacked, joined, split or transposed from tensors in files.

The conversion runs once on meta tensors. Each result gets a function that passes a box on to its inputs, so
a rank reads its shard of a layer's experts, and not all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise.checkpoint.safetensors import StoredTensor

BoxReader = Callable[[Tensor, Sequence[int]], None]
"""Fills a tensor with the box that has its shape and the given corner."""


class BoxReaders(TorchFunctionMode):
    """Follows a conversion of the tensors that `placeholder` gives."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, tuple[Tensor, BoxReader]] = {}
        """By `id`, with the tensor, so that no other takes that `id`."""
        self._is_followed = True

    def placeholder(self, stored: StoredTensor) -> Tensor:
        tensor = stored.meta.empty("meta")
        self._readers[id(tensor)] = tensor, stored.read_into
        return tensor

    def reader_of(self, tensor: Tensor) -> BoxReader | None:
        """None if the conversion did anything else to a tensor, such as reshaping it."""
        return self._readers[id(tensor)][1] if self._is_followed and id(tensor) in self._readers else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = [
            each for each in (result if type(result) is tuple else [result]) if isinstance(each, Tensor)
        ]
        if func.__name__ == "empty" or not (results or func.__name__ == "__setitem__"):
            return result
        try:
            readers = self._follow(func.__name__, results, *args, **(kwargs or {}))
        except (KeyError, TypeError):
            self._is_followed = False
        else:
            self._readers |= {id(each): (each, read) for each, read in zip(results, readers, strict=True)}
        return result

    def _follow(
        self, name: str, results: list[Tensor], source: Any, /, *args: Any, **kwargs: Any
    ) -> list[BoxReader]:
        """Raises `KeyError` for an unknown operator or input, and `TypeError` for an unknown argument."""
        inputs = [self._readers[id(each)] for each in (source if name in ("stack", "cat") else [source])]
        return _RULES[name](inputs, results, *args, **kwargs)


_Inputs = list[tuple[Tensor, BoxReader]]


def _stack(inputs: _Inputs, results: list[Tensor], dim: int = 0) -> list[BoxReader]:
    dim %= results[0].ndim

    def read(target: Tensor, corner: Sequence[int]) -> None:
        for (_, read_input), part in zip(inputs[corner[dim] :], target.unbind(dim), strict=False):
            read_input(part, [*corner[:dim], *corner[dim + 1 :]])

    return [read]


def _cat(inputs: _Inputs, results: list[Tensor], dim: int = 0) -> list[BoxReader]:
    def read(target: Tensor, corner: Sequence[int]) -> None:
        start = 0
        for tensor, read_input in inputs:
            first = max(start, corner[dim])
            end = min(start + tensor.shape[dim], corner[dim] + target.shape[dim])
            if first < end:
                read_input(
                    target.narrow(dim, first - corner[dim], end - first), _moved(corner, dim, first - start)
                )
            start += tensor.shape[dim]

    return [read]


def _split(inputs: _Inputs, results: list[Tensor], sizes: object, dim: int = 0) -> list[BoxReader]:
    def reader(start: int) -> BoxReader:
        return lambda target, corner: inputs[0][1](target, _moved(corner, dim, start + corner[dim]))

    return [reader(sum(each.shape[dim] for each in results[:place])) for place in range(len(results))]


def _transpose(inputs: _Inputs, results: list[Tensor], dim0: int, dim1: int) -> list[BoxReader]:
    def read(target: Tensor, corner: Sequence[int]) -> None:
        swapped = _moved(_moved(corner, dim0, corner[dim1]), dim1, corner[dim0])
        inputs[0][1](target.transpose(dim0, dim1), swapped)

    return [read]


def _copy(inputs: _Inputs, results: list[Tensor]) -> list[BoxReader]:
    return [inputs[0][1]]


def _moved(corner: Sequence[int], dim: int, position: int) -> list[int]:
    moved = list(corner)
    moved[dim] = position
    return moved


_RULES: dict[str, Callable[..., list[BoxReader]]] = {
    "stack": _stack,
    "cat": _cat,
    "chunk": _split,
    "split": _split,
    "transpose": _transpose,
    "contiguous": _copy,
    "clone": _copy,
}
