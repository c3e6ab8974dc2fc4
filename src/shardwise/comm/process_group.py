"""Our communicators as torch.distributed process groups, for DTensor, DDP, FSDP2 and checkpoints."""

import concurrent.futures
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import REDUCE_OPS, HostProcessGroup
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.async_work import Handle, QueuedWork
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import check_available
from shardwise.comm.job import Job
from shardwise.comm.world import CommGroup, current_world, has_joined
from shardwise.errors import RankTimeout, UsageError


def create(backend: str, name: str, ranks: Sequence[int], timeout: float, job: Job | None) -> "ProcessGroup":
    """A group of `ranks`, or of all if none are given. `job` is torch's view of the default group."""
    check_available(backend)
    if job is None and 0 < len(ranks) < dist.get_world_size() and not has_joined():
        raise UsageError(
            f"The first {name!r} group must hold all ranks. Call new_group(backend={name!r}) first."
        )
    if timeout == dist.default_pg_timeout.total_seconds():  # Half an hour, which nobody chose.
        timeout = DEFAULT_TIMEOUT
    world = current_world(timeout, job)
    return ProcessGroup(Communicator(CommGroup(world, ranks or range(world.size), timeout), backend), name)


class _Work(dist.Work):
    def __init__(
        self, handles: Sequence[Handle | None], result: object, then: Callable[[], object] | None = None
    ) -> None:
        super().__init__()
        self._handles = [handle for handle in handles if isinstance(handle, QueuedWork)]
        self._result, self._then = result, then
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        if self._handles:
            self._handles[-1].future.add_done_callback(self._settle)
        else:
            self._settle()

    def _settle(self, _: object = None) -> None:
        errors = [
            error for handle in self._handles if isinstance(error := handle.future.exception(), Exception)
        ]
        if errors:
            self._future.set_exception(errors[0])
            return
        if self._then:
            self._then()
        self._future.set_result(self._result)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """torch spells no timeout as zero. After one the call goes on, and may be waited for again."""
        if timeout and self._handles:
            last, seconds = self._handles[-1], timeout.total_seconds()
            if concurrent.futures.wait([last.future], seconds).not_done:
                raise RankTimeout(
                    f"{last.sequenced} did not complete within {seconds:g} s. Wait again, or for longer."
                )
        for handle in self._handles:
            handle.wait()
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def get_future(self) -> torch.futures.Future[Any]:
        # An error set from Python is only a value, which C++ would read as tensors. Raising it makes it real.
        return self._future.then(lambda future: future.wait())

    def result(self) -> Any:
        return self._result


class ProcessGroup(HostProcessGroup):
    """The method names and their lists of one tensor are torch's."""

    def __init__(self, comm: Communicator, backend_name: str) -> None:
        super().__init__(comm.rank, comm.world_size)  # type: ignore[call-arg]
        self._comm = comm
        self._backend_name = backend_name
        self._name = self._description = ""

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> _Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        op, later = _operator(opts), _is_async(opts)
        return _Work([self._comm.all_reduce(tensor, op, async_op=later) for tensor in tensors], tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Work:
        return _Work(
            [self._comm.reduce(tensors[0], opts.rootRank, _operator(opts), async_op=_is_async(opts))], tensors
        )

    def broadcast(self, tensors: list[Tensor], opts: Any) -> _Work:
        return _Work([self._comm.broadcast(tensors[0], opts.rootRank, async_op=_is_async(opts))], tensors)

    def barrier(self, opts: Any = None) -> _Work:
        return _Work([self._comm.barrier(async_op=_is_async(opts))], [])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> _Work:
        pairs = zip(outputs, inputs, strict=True)
        return _Work([self._comm.all_gather(*pair, async_op=_is_async(opts)) for pair in pairs], outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> _Work:
        pairs, op = zip(outputs, inputs, strict=True), _operator(opts)
        return _Work(
            [self._comm.reduce_scatter(*pair, op, async_op=_is_async(opts)) for pair in pairs], outputs
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> _Work:
        handle = self._comm.all_to_all(
            output, input, counts=sent or None, output_counts=received or None, async_op=_is_async(opts)
        )
        return _Work([handle], [output])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> _Work:
        whole, counts, spread = _collect(outputs[0])
        even = len({output.shape for output in outputs[0]}) == 1  # Then the ranks' shapes can be compared.
        piece, rows = (inputs[0], None) if even else (inputs[0].reshape(-1), counts)
        handle = self._comm.all_gather(whole, piece, counts=rows, async_op=_is_async(opts))
        return _Work([handle], outputs[0], spread)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> _Work:
        (whole, counts), (piece, _, spread) = _join(inputs[0]), _collect(outputs)
        if len({input.shape for input in inputs[0]}) == 1:
            whole, counts = whole.view(len(counts), *inputs[0][0].shape), []
        handle = self._comm.reduce_scatter(
            piece, whole, _operator(opts), counts=counts or None, async_op=_is_async(opts)
        )
        return _Work([handle], outputs, spread)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> _Work:
        (leaving, sent), (arriving, received, spread) = _join(inputs), _collect(outputs)
        handle = self._comm.all_to_all(
            arriving, leaving, counts=sent, output_counts=received, async_op=_is_async(opts)
        )
        return _Work([handle], outputs, spread)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> _Work:
        whole, _, spread = _collect(outputs[0]) if outputs and outputs[0] else (None, None, None)
        return _Work(
            [self._comm.gather(whole, inputs[0], opts.rootRank, async_op=_is_async(opts))], outputs, spread
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Work:
        whole = _join(inputs[0])[0] if inputs and inputs[0] else None
        return _Work(
            [self._comm.scatter(outputs[0], whole, opts.rootRank, async_op=_is_async(opts))], outputs
        )

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> _Work:
        return _Work([self._comm.send(tensors[0], dst, tag, async_op=True)], tensors)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> _Work:
        return _Work([self._comm.recv(tensors[0], src, tag, async_op=True)], tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> _Work:
        raise UsageError(f"The {self._backend_name} backend cannot receive from any rank. Pass src=.")

    allreduce_coalesced = allreduce
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        self._comm.close()

    def getBackendName(self) -> str:
        return self._backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", False))


def _operator(opts: Any) -> str:
    wanted = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
    for name, op in REDUCE_OPS.items():
        if wanted == op:
            return name
    raise UsageError("This backend reduces by SUM, AVG, PRODUCT, MIN or MAX. Use one of those, or Gloo.")


def _join(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]), [t.numel() for t in tensors]


def _collect(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int], Callable[[], None]]:
    """A flat buffer for `tensors`, their sizes, and a function that copies it out to them."""
    counts = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(counts))

    def spread() -> None:
        for tensor, piece in zip(tensors, flat.split(counts), strict=True):
            tensor.detach().copy_(piece.view_as(tensor))
        if flat.is_cuda:  # This may be a worker thread, for whose stream the caller's does not wait.
            torch.cuda.current_stream(flat.device).synchronize()

    return flat, counts, spread
