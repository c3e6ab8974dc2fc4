"""Builds the IR of a deep model from that of a shallow one, since tracing a layer is slow and copying it
is quick.

The shallow model keeps five groups of layers. The first and last may be unlike the rest, and the first
includes any layers before the repeats begin, such as the dense ones of a mixture of experts. The middle one
is copied, and its two neighbours show how a copy joins on.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from shardwise._torch.autograd import own_modules
from shardwise.graph.ir import Op, StepIR

_GROUPS, _MIDDLE = 5, 2
_MOST_UNLIKE = 8


@dataclass(frozen=True)
class Stack:
    """A list of layers that repeat with some period."""

    path: str
    period: int
    removed: int  # groups
    start: int = 0  # the layer from which they repeat

    def layer(self, path: str) -> int | None:
        """The place in this list of the layer that holds `path`."""
        index = path.removeprefix(f"{self.path}.").partition(".")[0]
        return int(index) if path.startswith(f"{self.path}.") else None

    def group(self, path: str) -> int | None:
        return None if (layer := self.layer(path)) is None else max(layer - self.start, 0) // self.period

    def moved(self, path: str, groups: int) -> str:
        if (layer := self.layer(path)) is None:
            return path
        return f"{self.path}.{layer + groups * self.period}{path.removeprefix(f'{self.path}.{layer}')}"


@contextlib.contextmanager
def truncated(model: nn.Module) -> Iterator[list[Stack]]:
    """Temporarily removes the last layers from the model's long lists."""
    stacks: list[Stack] = []
    with contextlib.ExitStack() as restore:
        for path, layers in list(model.named_modules()):
            nested = any(stack.layer(path) is not None for stack in stacks)
            if nested or not path or not isinstance(layers, nn.ModuleList):
                continue
            if repeats := _repeats(model, layers):
                start, period = repeats
                stacks.append(Stack(path, period, (len(layers) - start) // period - _GROUPS, start))
                table = own_modules(layers)
                surplus = list(table)[len(layers) - stacks[-1].removed * period :]
                restore.callback(table.update, {key: table.pop(key) for key in surplus})
        yield stacks


def _repeats(model: nn.Module, layers: nn.ModuleList) -> tuple[int, int] | None:
    """The first layer that repeats, and the period."""
    # Hugging Face models choose each layer's mask by this list.
    kinds = getattr(getattr(model, "config", None), "layer_types", None) or ()
    fingerprints = [
        (_fingerprint(layer, index), kinds[index : index + 1]) for index, layer in enumerate(layers)
    ]
    parameters = [id(parameter) for layer in layers for parameter in layer.parameters()]
    if len(set(parameters)) < len(parameters):
        return None
    for start in range(min(_MOST_UNLIKE, len(layers)) + 1):
        rest = fingerprints[start:]
        for period in range(1, len(rest) // (_GROUPS + 1) + 1):
            if rest[period:] == rest[:-period]:
                return start, period
    return None


def _fingerprint(layer: nn.Module, index: int) -> list[object]:
    """All that tells one layer from another, other than its own number."""
    settings = [
        (path, type(module), key, value)
        for path, module in layer.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None) and not (value == index and key.startswith("layer_i"))
    ]
    return [*settings, *((name, p.shape, p.dtype, p.requires_grad) for name, p in layer.named_parameters())]


def repeat_layers(ir: StepIR, stack: Stack) -> StepIR | None:
    """`ir` with the layers that were taken out. None unless the middle ones are alike, and join only
    their neighbours."""
    ops = ir.ops
    groups = [stack.group(op.block) for op in ops]
    members: dict[int | None, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    before, middle, after = (members[_MIDDLE + step] for step in (-1, 0, 1))
    runs = [
        list(run) for _, run in itertools.groupby(range(len(ops)), lambda i: (groups[i], ops[i].backward))
    ]
    signatures = [[ops[index].signature for index in group] for group in (before, middle, after)]
    if not middle or signatures != [signatures[0]] * 3 or sum(groups[run[0]] == _MIDDLE for run in runs) > 2:
        return None
    counterparts = dict(zip(before + after, middle * 2, strict=True))
    last = stack.removed

    def resolve(index: int, reader: int, copy: int) -> tuple[int, int]:
        """Which copy of which operator is meant, where a copy of `reader` names operator `index`."""
        theirs, ours = groups[index], groups[reader]
        if theirs == _MIDDLE:
            return index, {_MIDDLE - 1: 0, _MIDDLE: copy, _MIDDLE + 1: last}[-1 if ours is None else ours]
        if ours == _MIDDLE and index in counterparts and theirs and 0 <= copy + theirs - _MIDDLE <= last:
            return counterparts[index], copy + theirs - _MIDDLE
        return index, 0

    order = []
    for run in runs:
        copies = range(last + 1 if groups[run[0]] == _MIDDLE else 1)
        order += [(i, copy) for copy in (reversed(copies) if ops[run[0]].backward else copies) for i in run]
    places = {instance: place for place, instance in enumerate(order)}
    span = max(ir.makers) + 1

    def operand(value: int, reader: int, copy: int) -> int:
        maker, place = ir.makers[value]
        maker, copy = resolve(maker, reader, copy)
        return ops[maker].results[place - ops[maker].signature.arity] + copy * span

    def renamed(path: str, copy: int) -> str:
        group = stack.group(path)
        if group is None or group < _MIDDLE:
            return path
        return stack.moved(path, copy if group == _MIDDLE else last)

    def made(index: int, copy: int) -> Op:
        op = ops[index]
        return Op(
            op.signature,
            tuple(operand(value, index, copy) for value in op.operands),
            tuple(value + copy * span for value in op.results),
            renamed(op.module, copy),
            renamed(op.block, copy),
            op.backward,
            -1 if op.anchor < 0 else places[resolve(op.anchor, index, copy)],
            renamed(op.name, copy),
        )

    try:
        longer = tuple(made(*instance) for instance in order)
    except KeyError:  # something other than a neighbour reads the middle group
        return None
    names = {renamed(name, copy): name for name in ir.parameters for copy in range(last + 1)}
    return replace(
        ir,
        ops=longer,
        parameters={new: ir.parameters[old] for new, old in names.items()},
        trainable=frozenset(new for new, old in names.items() if old in ir.trainable),
    )
