import dataclasses
from collections import namedtuple
from types import MappingProxyType, SimpleNamespace

import torch
from torch.utils._pytree import register_pytree_node

from shardwise._torch.tree import (
    copy_containers,
    is_opaque,
    leaves,
    leaves_by_path,
    map_leaves,
    map_with_path,
)

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


class Cache:
    def __init__(self, *items):
        self.items = list(items)


def test_containers_are_copied_as_their_own_types():
    tree = {"a": [1, (2, Pair(3, 4))], "b": torch.Size([5])}
    doubled = map_leaves(lambda number: 2 * number, tree)
    assert leaves(doubled) == [2, 4, 6, 8, 10]
    assert (type(doubled["a"][1][1]), type(doubled["b"])) == (Pair, torch.Size)
    assert leaves(tree) == [1, 2, 3, 4, 5]


def test_a_predicate_opens_dataclasses_and_any_mapping():
    tree = [Record(1), MappingProxyType({"a": 2})]
    assert leaves(tree) == tree
    assert map_leaves(str, tree, lambda value: isinstance(value, int)) == [Record("1"), {"a": "2"}]


def test_paths_reach_into_objects_that_hold_tensors():
    tensor, opaque = torch.ones(1), Cache("text")
    tree = {"a": Cache(tensor), "b": (opaque, Record(SimpleNamespace(n=1)))}
    assert leaves_by_path(tree, "x") == {
        "x['a'].items[0]": tensor,
        "x['b'][0]": opaque,
        "x['b'][1].value.n": 1,
    }
    assert map_with_path(lambda path, _: path, tree, "x")["a"].items == ["x['a'].items[0]"]
    assert tree["a"].items[0] is tensor


def test_a_copy_of_the_containers_shares_the_tensors_and_ends_in_a_cycle():
    cache = Cache(tensor := torch.ones(1))
    cache.items.append(cache)
    (copied,) = copy_containers((cache,), 4)
    cache.items.clear()
    assert len(copied.items) == 2
    assert copied.items[0] is tensor


class Registered:
    __slots__ = ("name", "value")

    def __init__(self, value, name):
        self.value, self.name = value, name


register_pytree_node(
    Registered, lambda each: ([each.value], each.name), lambda values, name: Registered(*values, name)
)


def test_a_type_that_is_registered_with_torch_is_opened_and_a_cache_is_not():
    cache = Cache(torch.ones(1))
    tree = [Registered(Record(1), "kept"), cache]
    assert leaves(tree, is_opaque) == [1, cache]
    changed = map_leaves(lambda leaf: leaf if leaf is cache else leaf + 1, tree, is_opaque)
    assert (changed[0].value, changed[0].name, changed[1]) == (Record(2), "kept", cache)
    assert leaves_by_path(tree[0], "result") == {"result[0].value": 1}
