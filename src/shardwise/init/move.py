"""Moves a model to its device and precision, without ever having all of a sharded one there."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._torch.quantised import is_quantised, unsharded_parameters
from shardwise._torch.subclass import hold_place


class ModelMove:
    """A parameter that is on meta, or is to be sharded, arrives with its shape and type but takes no memory.

    Its values and its optimizer state follow when `bring` is called, just before it is sharded.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        precision: str | None,
        *,
        is_sharded: bool,
    ) -> None:
        self._optimizers, self._device, self._precision = optimizers, device, precision
        self._left_behind: dict[int, Tensor] = {}
        unsharded = set(map(id, unsharded_parameters(model).values()))
        for parameter in (each for each in model.parameters() if id(each) not in unsharded):
            if parameter.is_meta:
                hold_place(parameter, self._convert)
            elif is_sharded and (parameter.device, parameter.dtype) != (device, self._dtype_of(parameter)):
                self._left_behind[id(parameter)] = parameter.data
                parameter.data = self._convert(parameter.new_zeros(())).expand(parameter.shape)
        model.to(device)
        for tensor in (*model.parameters(), *model.buffers()):
            if not is_quantised(tensor):
                tensor.data = self._convert(tensor.data)
        for stepped in {key for optimizer in optimizers for key in optimizer.state}:
            if id(stepped) not in self._left_behind:
                self._bring_state(stepped)

    def bring(self, parameter: Tensor, *, with_values: bool) -> None:
        if (values := self._left_behind.pop(id(parameter), None)) is not None:
            if with_values:
                parameter.data = self._convert(values)
            self._bring_state(parameter)

    def _bring_state(self, parameter: Tensor) -> None:
        for state in (optimizer.state.get(parameter, {}) for optimizer in self._optimizers):
            state.update(
                {k: self._convert(v) for k, v in state.items() if isinstance(v, Tensor) and k != "step"}
            )

    def _convert(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype_of(tensor))

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return torch.float32 if self._precision and is_half else tensor.dtype
