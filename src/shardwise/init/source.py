"""Finds a value for every tensor before any is changed, then gives each rank its shards."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise._torch.quantised import is_quantised
from shardwise._torch.subclass import own_buffers
from shardwise._utils.stores import real_name
from shardwise._utils.wording import contrast
from shardwise.checkpoint.errors import all_gather_results, raise_on_all_ranks
from shardwise.checkpoint.safetensors import Index
from shardwise.comm.communicator import Communicator
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.init.meta import DeferredInit, DeferredTensor
from shardwise.init.pretrained import TensorSource, WeightFiles, loaded_from, match

LABEL = "distribute()"


class WeightSource:
    """Every rank must build it. If that raises, it does so on all, and the model is as it was.
    Otherwise the buffers have their values, and those of the parameters wait for `take`."""

    def __init__(
        self,
        model: nn.Module,
        weights: str | os.PathLike[str] | None,
        init: Callable[[nn.Module], object] | None,
        seed: int,
        comm: Communicator,
    ) -> None:
        self._comm = comm
        self._sources: dict[int, TensorSource] = {}
        """By the `id` of a parameter or buffer, as are the deferred tensors."""
        self._deferred: dict[int, DeferredTensor] = {}
        self._extras: list[tuple[nn.Module, Any]] = []
        self.paths = [os.path.realpath(path) for path in loaded_from(model)]
        """The files and folders that the model's weights were read from, here or by `from_pretrained`."""
        requests = all_gather_results(comm, LABEL, lambda: self._open(model, weights, init))
        if len(set(requests)) > 1:
            differences = contrast((rank, f"with {request}") for rank, request in enumerate(requests))
            raise UsageError(
                f"The ranks differ in their first values: {differences}. Give all of them the same."
            )
        if _needs_values(model, weights, init):
            self._prepare(model, init, seed)
        if weights is not None:
            with raise_on_all_ranks(comm, LABEL):
                for module, state in self._extras:
                    module.set_extra_state(state)

    def provides(self, parameter: Tensor) -> bool:
        """If not, the parameter has its values already."""
        return id(parameter) in self._sources or id(parameter) in self._deferred

    def take(self, parameter: Tensor, index: Index | None = None) -> Tensor:
        """A parameter's first values, or a box of them in memory of its own. Every rank must ask for each
        parameter once, in the same order."""
        if source := self._sources.pop(id(parameter), None):
            with raise_on_all_ranks(self._comm, LABEL):
                return source.read(index, parameter.dtype, parameter.device)
        deferred = self._deferred.pop(id(parameter), None)
        whole = deferred.take() if deferred else parameter.data
        if index is None:
            return whole.to(parameter.device, parameter.dtype)
        is_copy = deferred is None or whole[index].shape != whole.shape
        return whole[index].to(parameter.device, parameter.dtype, copy=is_copy).contiguous()

    def _open(self, model: nn.Module, weights: object, init: object) -> str:
        """Returns what the ranks must agree on."""
        if not isinstance(weights, str | os.PathLike | None):
            raise UsageError(
                f"weights must be the path or name of safetensors, not a {type(weights).__name__}. "
                "For a state dict, call model.load_state_dict first."
            )
        if not (init is None or callable(init)) or isinstance(init, nn.Module):
            raise UsageError(f"init must be a function of one module, as for Module.apply, not {init!r}.")
        if any(map(is_quantised, model.parameters())) and _needs_values(model, weights, init):
            raise UsageError(
                "A model with quantised weights must have all its values already, so it cannot take weights= "
                "or init=, or be on the meta device. Load it with from_pretrained(quantization_config=...)."
            )
        request = "init=" if init else "no init="
        if weights is None:
            return f"{request} and no weights="
        files = WeightFiles(weights)
        self._sources, warning = match(model, files, may_lack=init is not None)
        self._extras = files.read_extra_state(model)
        read = {files.path, *(stored.path for stored in files.tensors.values())}
        self.paths += sorted(set(map(real_name, read)))
        if warning and self._comm.rank == 0:
            warnings.warn(warning, ShardwiseWarning, stacklevel=6)
        return f"{request} and weights of fingerprint {files.fingerprint}"

    def _prepare(self, model: nn.Module, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        work = DeferredInit(model, self._sources, self._comm)
        with raise_on_all_ranks(self._comm, LABEL):
            work.run(init, seed)
        with raise_on_all_ranks(self._comm, LABEL):
            buffers = list(work.buffers())
        for buffer in model.buffers():
            self._sources.pop(id(buffer), None)  # Its id may come to be another tensor's.
        for module, name, values in buffers:
            own_buffers(module)[name] = values
        self._deferred = work.finish_parameters()


def _needs_values(model: nn.Module, weights: object, init: object) -> bool:
    tensors = (*model.parameters(), *model.buffers())
    return bool(init) or weights is not None or any(each.is_meta for each in tensors)
