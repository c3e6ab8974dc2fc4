"""Divides parameters into groups, each of which is all-gathered, resharded and reduced as one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from shardwise.state.param import ShardedParam

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

# A group should be worth a collective, and a small part of the model.
_ENOUGH_BYTES = 4 << 20
_SMALL_PART = 1 / 16
_LARGE_PART = 1 / 3


@dataclass(eq=False)
class ParamGroup:
    index: int
    params: list[ShardedParam]
    modules: list[nn.Module]
    """While one of these runs, the group is in use."""

    @property
    def nbytes(self) -> int:
        return sum(param.nbytes for param in self.params)


def find_param_groups(model: nn.Module, params: Sequence[ShardedParam]) -> list[ParamGroup]:
    """A group for each block of the model, with small neighbours joined.

    Any grouping gives the right result, since a parameter is unsharded whenever it is read.
    """
    by_id = {id(param.parameter): param for param in params}
    total = sum(param.nbytes for param in params)
    enough = min(_ENOUGH_BYTES, total * _SMALL_PART)

    def size(module: nn.Module) -> int:
        return sum(by_id[id(parameter)].nbytes for parameter in module.parameters())

    def blocks(module: nn.Module, listed: bool) -> Iterator[tuple[nn.Module, bool]]:
        """Modules, each with whether its children's parameters go with it."""
        # An item of a list is a block, unless it is a whole stage with a list of blocks of its own.
        # So is any other module that holds no list and is not much of the model.
        has_list = any(isinstance(inner, CONTAINERS) for inner in module.modules())
        small = size(module) <= total * _LARGE_PART
        if (listed and (small or not has_list)) or (small and not has_list):
            yield module, True
            return
        yield module, False
        for child in module.children():
            yield from blocks(child, isinstance(module, CONTAINERS))

    groups: list[ParamGroup] = []
    unclaimed = dict(by_id)
    for module, recurse in blocks(model, listed=False):
        claimed = [unclaimed.pop(id(p)) for p in module.parameters(recurse) if id(p) in unclaimed]
        if not claimed:
            continue
        group = ParamGroup(len(groups), claimed, [module] if recurse else [])
        if groups and groups[-1].nbytes + group.nbytes <= enough:
            groups[-1].params += group.params
            groups[-1].modules += group.modules
        else:
            groups.append(group)
    return groups
