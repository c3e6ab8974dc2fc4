"""The training step to be planned, at each size of micro-batch."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from shardwise._utils.host import no_collection
from shardwise.data.rows import count_rows, take_rows
from shardwise.errors import CaptureError
from shardwise.graph.ir import StepIR, Weighting
from shardwise.graph.ir.batch_dim import RowSplit, adds_up, find_row_split, with_rows
from shardwise.graph.ir.build import build_ir
from shardwise.graph.ir.repeat import repeat_layers, truncated
from shardwise.graph.trace.capture import capture
from shardwise.graph.trace.target import traced_on
from shardwise.rules.decomposition import Coverage, decompose


class Workload:
    def __init__(
        self,
        ir_at: Callable[[int], StepIR],
        rows: int,
        aliases: Mapping[str, list[str]],
        optimizer_states: int = 2,
        forward_at: Callable[[int], StepIR] | None = None,
    ) -> None:
        """`ir_at` captures the step for a number of rows, and `forward_at` may capture only its forward
        pass. `aliases` has all names of each parameter."""
        self.rows, self.aliases, self.optimizer_states = rows, aliases, optimizer_states
        self.coverage: Coverage | None = None
        self._ir_at = functools.cache(ir_at)
        self._forward_at = forward_at or self._ir_at
        self._split = functools.cache(self._new_split)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any],
        batch: Any,
        *,
        device: str,
        compute_dtype: torch.dtype | None = None,
        optimizer_states: int = 2,
    ) -> "Workload":
        """For planning alone. Only the distinct layers are traced, and the model may be on `meta`."""
        autocast = torch.autocast(traced_on(torch.device(device)).type, compute_dtype, bool(compute_dtype))
        training = torch.enable_grad()(autocast(loss_fn))  # A forward pass alone takes the same path.

        def traced(part: Any, backward: bool) -> StepIR:
            captured = capture(training, model, part, gradients=backward, device=device)
            step, coverage = decompose(captured, split_classes=True)
            workload.coverage = coverage if backward else workload.coverage
            return build_ir(step)

        @no_collection()
        def ir_at(rows: int, backward: bool = True) -> StepIR:
            part = take_rows(batch, range(rows))
            # A model that counts its layers for itself cannot be truncated: its capture then fails.
            with truncated(model) as stacks, suppress(CaptureError) if stacks else nullcontext():
                ir: StepIR | None = traced(part, backward)
                for stack in stacks:
                    ir = ir and repeat_layers(ir, stack)
                if ir:
                    return ir
            return traced(part, backward)

        forward_at = functools.partial(ir_at, backward=False)
        workload = cls(ir_at, count_rows(batch), aliases_of(model), optimizer_states, forward_at)
        return workload

    @property
    def divisible(self) -> bool:
        """Whether the rows are independent and the loss ends in a mean. `adds_up` makes the final check."""
        ir, split = self._split(self.rows)
        return split.independent and ir.weighting in (Weighting.TARGETS, Weighting.ROWS, Weighting.GIVEN)

    def adds_up(self, micro_batches: int) -> bool:
        """Whether so many micro-batches provably give the whole batch's result. It takes another capture."""
        return self.divisible and adds_up(*self.at(1), self._forward_at(-(-self.rows // micro_batches)))

    @property
    def rows_interact(self) -> bool:
        return self.rows > 1 and not self._split(self.rows)[1].independent

    def at(self, micro_batches: int) -> tuple[StepIR, RowSplit]:
        """The IR of the largest micro-batch, and how its rows split."""
        return self._split(-(-self.rows // micro_batches))

    def _new_split(self, rows: int) -> tuple[StepIR, RowSplit]:
        if rows == self.rows or self.rows_interact:
            ir = self._ir_at(rows)
            return ir, find_row_split(ir, rows)
        ir, split = self._split(self.rows)
        return with_rows(ir, split, self.rows, rows), split


def aliases_of(model: nn.Module) -> dict[str, list[str]]:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return {own[0]: own for own in names.values()}
