"""Tensor parallelism as limits on a solve, so that it needs no table for each model.

No matrix product is left whole or split by rows, and its weight is split with it. Norms are split by
sequence, and the embedding and the loss by vocabulary (Korthikanti et al., 2022). Moving the least data then
pairs columns with rows, and splits attention by heads.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from shardwise.flow import Flow, Op, Role
from shardwise.layout import Placement, Shard
from shardwise.planner.folding import Variable, weights_behind
from shardwise.planner.space import Allowed

Test = Callable[[Sequence[Placement]], bool]
"""Whether a strategy's placements will do."""


class TensorAxis:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._behind = flow, weights_behind(flow)
        shapes = {name: spec.shape for name, spec in flow.parameters.items()}
        products = {index: op for index, op in enumerate(flow.ops) if op.form.is_heavy}
        read = {self._behind.get(value) for op in products.values() for value in op.operands}
        self._matrices = {name for name in read if name and len(shapes[name]) > 1}
        looked_up = {self._behind.get(op.operands[0]) for op in flow.ops if op.form.name == "embedding"}
        sizes = {name: math.prod(shapes[name]) for name in looked_up if name}
        self._vocabularies = {name for name, size in sizes.items() if size == max(sizes.values())}
        self._words = {shapes[name][:1] for name in self._vocabularies}
        self._loss = range(
            max((index for index, op in products.items() if not op.backward), default=0),
            min((index for index, op in products.items() if op.backward), default=len(flow.ops)),
        )

    def allowed(self, variable: Variable, by_rows: int | None) -> Allowed:
        """`by_rows` is the strategy that data parallelism would take."""
        options = {i: each.placements for i, each in enumerate(variable.form.strategies) if i != by_rows}
        test = self._of_parameter(variable.names[0]) if variable.stored else self._of_op(variable.ops[0])
        wanted = [index for index, placements in options.items() if test and test(placements)]
        return Allowed(tuple(wanted or options), (0,))

    def _of_parameter(self, name: str) -> Test | None:
        if name in self._vocabularies:
            return lambda placements: placements[1] == Shard(0)
        return splits if name in self._matrices else None

    def _of_op(self, index: int) -> Test | None:
        op = self._flow.ops[index]
        if op.form.role is not Role.COMPUTE:
            return None
        if op.form.is_heavy or op.form.name.startswith("embedding"):
            names = map(self._behind.get, op.operands)
            held = [
                at for at, name in enumerate(names) if name in self._matrices or name in self._vocabularies
            ]
            if held:
                return lambda placements: splits(placements[at] for at in held)
            return splits if op.form.is_heavy else None
        if index in self._loss:
            for at, spec in enumerate(op.form.tensors):
                if spec.ndim > 1 and spec.shape[-1:] in self._words:
                    return _splitting(at, spec.ndim - 1)
        return _splitting(op.form.arity, 1) if self._is_norm(op) else None

    def _is_norm(self, op: Op) -> bool:
        """Whether it scales tokens by a weight, or finds the factor by which a norm scales them."""
        form = op.form
        if op.backward or form.arity == len(form.tensors) or form.tensors[form.arity].ndim != 3:
            return False
        pairs = zip(op.operands, form.tensors, strict=False)
        has_gain = any(value in self._behind and spec.ndim == 1 for value, spec in pairs)
        return form.name == "rsqrt" or "norm" in form.name or (form.name == "mul.Tensor" and has_gain)


def splits(placements: Iterable[Placement]) -> bool:
    return any(isinstance(each, Shard) for each in placements)


def _splitting(place: int, dim: int) -> Test:
    return lambda placements: isinstance(own := placements[place], Shard) and own.dim == dim
