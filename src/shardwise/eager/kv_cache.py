"""Lets like blocks share one compiled graph, though each fills its own layer of transformers' cache.

A block looks up `cache.layers[self.layer_idx]`, and the compiler guards an index into a list by its value.
So for the call `layer_idx` is symbolic, and the list first compares the index with the block's own. The guard
is then that the two are equal. Any other use of the number is guarded by its value as before.
"""

import contextlib
import sys
from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardwise._torch.compiling import symbolic_attributes


def find_cache(args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    caches = sys.modules.get("transformers.cache_utils")
    found = (each for each in (*args, *kwargs.values()) if caches and isinstance(each, caches.Cache))
    return next(found, None)


def is_decoding(cache: Any) -> bool:
    """A block would then be compiled for the prompt, and again as the cache grows."""
    return cache is not None and not torch.is_grad_enabled()


class _Layers(UserList[Any]):
    """A view of a cache's list of layers, for one block."""

    layer_idx: int
    own: Any

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.data[index]


@contextlib.contextmanager
def sharing_graphs(cache: Any, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Around a call of the compiled block that has these modules."""
    layers: Any = getattr(cache, "layers", None)
    numbers = (vars(each).get("layer_idx") for each in modules) if type(layers) is list else ()
    if (number := next((each for each in numbers if each in range(len(layers))), None)) is None:
        yield
        return
    view = cache.layers = _Layers()
    view.data, view.layer_idx, view.own = layers, number, layers[number]
    try:
        with symbolic_attributes("layer_idx"):
            yield
    finally:
        cache.layers = layers
