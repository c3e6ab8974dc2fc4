"""Finds a value for every tensor before any is changed, then hands each rank its rows."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise._torch.subclass import own_buffers
from shardwise._utils.wording import contrast
from shardwise.checkpoint.together import together
from shardwise.comm.communicator import Communicator
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.init import defaults
from shardwise.init.extra_state import read_extras
from shardwise.init.files import TensorSource, WeightFiles
from shardwise.init.meta import DeferredInit, DeferredTensor
from shardwise.init.pretrained import match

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
        self.paths = [os.path.realpath(path) for path in defaults.loaded_from(model)]
        """The files and folders that the model's weights were read from, here or by `from_pretrained`."""
        requests = together(comm, LABEL, lambda: self._open(model, weights, init))
        if len(set(requests)) > 1:
            deeds = contrast((rank, f"with {request}") for rank, request in enumerate(requests))
            raise UsageError(f"The ranks differ in their first values: {deeds}. Give all of them the same.")
        if init or weights is not None or any(t.is_meta for t in (*model.parameters(), *model.buffers())):
            self._prepare(model, init, seed)
        if weights is not None:
            together(comm, LABEL, self._set_extras)

    def provides(self, parameter: Tensor) -> bool:
        """If not, the parameter has its values already."""
        return id(parameter) in self._sources or id(parameter) in self._deferred

    def take(self, parameter: Tensor, rows: slice | None = None) -> Tensor:
        """A parameter's first values, or some rows of them in memory of their own. Every rank must ask
        for each parameter once, in the same order."""
        if source := self._sources.pop(id(parameter), None):
            read: list[Tensor] = []
            together(
                self._comm, LABEL, lambda: read.append(source.read(parameter.dtype, parameter.device, rows))
            )
            return read[0]
        deferred = self._deferred.pop(id(parameter), None)
        whole = deferred.take() if deferred else parameter.data
        if rows is None:
            return whole.to(parameter.device, parameter.dtype)
        is_copy = deferred is None or whole[rows].shape != whole.shape
        return whole[rows].to(parameter.device, parameter.dtype, copy=is_copy).contiguous()

    def _open(self, model: nn.Module, weights: object, init: object) -> str:
        """Returns what the ranks must agree on."""
        if not isinstance(weights, str | os.PathLike | None):
            raise UsageError(
                f"weights must be the path or name of safetensors, not a {type(weights).__name__}. "
                "For a state dict, call model.load_state_dict first."
            )
        if not (init is None or callable(init)) or isinstance(init, nn.Module):
            raise UsageError(f"init must be a function of one module, as for Module.apply, not {init!r}.")
        request = "init=" if init else "no init="
        if weights is None:
            return f"{request} and no weights="
        files = WeightFiles(weights)
        self._sources, remark = match(model, files, may_lack=init is not None)
        self._extras = read_extras(model, files)
        read = {files.path, *(entry.path for entry in files.entries.values())}
        self.paths += sorted({os.path.realpath(path) for path in read})
        if remark and self._comm.rank == 0:
            warnings.warn(remark, ShardwiseWarning, stacklevel=6)
        return f"{request} and weights of fingerprint {files.fingerprint}"

    def _set_extras(self) -> None:
        for module, state in self._extras:
            module.set_extra_state(state)

    def _prepare(self, model: nn.Module, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        work = DeferredInit(model, self._sources, self._comm)
        together(self._comm, LABEL, lambda: work.run(init, seed))
        buffers: list[tuple[nn.Module, str, Tensor | None]] = []
        together(self._comm, LABEL, lambda: buffers.extend(work.buffers()))
        for buffer in model.buffers():
            self._sources.pop(id(buffer), None)  # Its id may come to be another tensor's.
        for module, name, values in buffers:
            own_buffers(module)[name] = values
        self._deferred = work.finish_parameters()
