"""Lets like blocks share one compiled graph, though each fills its own layer of transformers' cache.

A block looks up `cache.layers[self.layer_idx]`, and the compiler guards an index into a list by its value.
So for the call `layer_idx` is symbolic, and the list first compares the index with the block's own. The guard
is then that the two are equal. Any other use of the number is guarded by its value.
"""

import contextlib
import sys
from collections import UserList
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._torch.compiling import symbolic_attributes


def find_cache(args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    caches = sys.modules.get("transformers.cache_utils")
    found = (each for each in (*args, *kwargs.values()) if caches and isinstance(each, caches.Cache))
    return next(found, None)


def _own_layer(cache: Any, block: nn.Module) -> int | None:
    """None for an encoder-decoder's cache, or one that makes its layers as they are used."""
    if type(layers := getattr(cache, "layers", None)) is not list:
        return None
    numbers = (vars(each).get("layer_idx") for each in block.modules())
    return next((each for each in numbers if each in range(len(layers))), None)


def may_be_decoding(cache: Any, block: nn.Module) -> bool:
    """The block would then be compiled again as the cache grows. An evaluation's cache is empty."""
    if cache is None or torch.is_grad_enabled():
        return False
    number = _own_layer(cache, block)
    return number is None or bool(getattr(cache.layers[number], "is_initialized", True))


class _Layers(UserList[Any]):
    """A view of a cache's list of layers, for one block."""

    layer_idx: int
    own: Any

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.data[index]


@contextlib.contextmanager
def sharing_graphs(cache: Any, block: nn.Module) -> Iterator[None]:
    """Around a call of a compiled block."""
    if (number := _own_layer(cache, block)) is None:
        yield
        return
    layers, view = cache.layers, _Layers()
    view.data, view.layer_idx, view.own, cache.layers = layers, number, layers[number], view
    try:
        with symbolic_attributes("layer_idx"):
            yield
    finally:
        cache.layers = layers
