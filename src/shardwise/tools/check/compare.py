"""Records the tensors of one run, and compares another's with them.

Tensors are read, stored and measured one at a time, since a model may fit in memory only once.
"""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from shardwise.comm.communicator import Communicator
from shardwise.data.rows import fields_of
from shardwise.engine.batch_tensor import BatchTensor
from shardwise.tools.check.verdict import ROUNDING, ComparisonPoint, Gap, Kind, RunLog, Undecided, coarsest

# --- Storing and measuring tensors ---

_SKETCH = 4099  # A prime, so that it lines up with no tensor's rows.
_PIECE = 256 * _SKETCH


class TensorFolder:
    """The tensors of one comparison point, each in a file of its own."""

    def __init__(self, folder: Path, point: int) -> None:
        self._folder = folder / str(point)

    def put(self, name: str, tensor: Tensor) -> None:
        self._folder.mkdir(exist_ok=True)
        try:
            save_file({"tensor": tensor.contiguous()}, self._path(name))
        except Exception as error:  # safetensors has one type for all that goes wrong.
            raise Undecided(
                f"Cannot record {name} in {self._folder}: {error}. If the disk is full, "
                "set TMPDIR to a folder with more room, or pass fewer --steps."
            ) from None

    def get(self, name: str) -> Tensor | None:
        return load_file(path)["tensor"] if (path := self._path(name)).exists() else None

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.safetensors"


def full_tensor(tensor: Tensor) -> Tensor:
    """All of `tensor`, dense, real and on the CPU. Every rank must call it."""
    with torch.no_grad():
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        tensor = tensor.detach().to_dense().cpu()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """The reverse of `full_tensor`, on one rank. Autograd is not told, so a live graph stays valid."""
    target = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    if target.shape == values.shape:
        target.copy_(values)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")


def measure(kind: Kind, name: str, ours: Tensor, theirs: Tensor) -> Gap:
    """NaNs and infinities agree if both have them in the same places."""
    gap = Gap(kind, name, dtype_name(ours.dtype), 0.0, 0.0, 0.0)
    if ours.shape != theirs.shape:
        gap.distance = math.inf
        return gap
    for pieces in zip(ours.flatten().split(_PIECE), theirs.flatten().split(_PIECE), strict=True):
        a, b = (piece.double() for piece in pieces)
        if not (a.isfinite().all() and b.isfinite().all()):
            gap.is_finite = False
            gap.distance += 0 if torch.equal(a.isfinite(), b.isfinite()) else math.inf
            a, b = _finite(a), _finite(b)
        gap.distance = math.hypot(gap.distance, (a - b).norm())
        gap.size, gap.other_size = math.hypot(gap.size, a.norm()), math.hypot(gap.other_size, b.norm())
    return gap


def sketch(tensor: Tensor) -> Tensor:
    """A few thousand numbers, as far from another tensor's as the tensors are from each other.

    It is a count sketch (Charikar et al., 2002): stretches of the tensor, added with random signs.
    """
    if tensor.numel() <= _SKETCH:
        return _finite(tensor.double())
    generator = torch.Generator().manual_seed(0)
    total = torch.zeros(_SKETCH, dtype=torch.float64, device="cpu")
    for piece in tensor.flatten().split(_PIECE):
        rows = torch.nn.functional.pad(_finite(piece.double()), (0, -len(piece) % _SKETCH)).view(-1, _SKETCH)
        total += (torch.randint(2, (len(rows),), generator=generator, device="cpu") * 2 - 1).double() @ rows
    return total


def nudged(tensor: Tensor, by: float, generator: torch.Generator) -> Tensor:
    """`tensor` with a random relative error of up to `by` in each element."""
    result = tensor.clone(memory_format=torch.contiguous_format)
    for piece in result.view(-1).split(_PIECE):
        piece.addcmul_(piece, torch.empty_like(piece).uniform_(-1, 1, generator=generator), value=by)
    return result


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def digest_rows(batch: Any) -> list[int]:
    """A digest of each row. A global batch is gathered, so every rank must call it for one."""
    tensors = [
        full_tensor(field)
        for field in fields_of(batch)
        if type(field) in (Tensor, BatchTensor) and field.ndim and field.layout == torch.strided
    ]
    rows = len(tensors[0]) if tensors else 0
    fields = [each for each in tensors if len(each) == rows and each.numel()]
    return [sum(checksum(each[row]) for each in fields) for row in range(rows)]


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


# --- What each run does with the tensors of a comparison point ---

_MOST_STEPS_FACTOR = 5
"""For the sake of an optimizer that is slower, or has yet to train, one may take up to this many times the
steps that were asked for."""


@dataclass
class Progress:
    """Of one optimizer."""

    label: str
    steps: int = 0
    overflowed: int = 0
    with_gradient: int = 0
    """The steps that had a gradient other than zero, and did not overflow."""
    has_moved: bool = False
    """Whether any of those changed a weight. The first may not, if the learning rate warms up from 0."""


class NamedTensor(NamedTuple):
    kind: Kind
    name: str
    tensor: Tensor
    """For a gradient, its parameter."""

    @property
    def value(self) -> Tensor | None:
        return self.tensor.grad if self.kind == "gradient" else self.tensor


class Trial(ABC):
    """One run of the script."""

    seed = 0
    """For what the models draw besides dropout, where that differs on N ranks."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.outputs = folder, folder.resolve() / "outputs"
        self.log = RunLog()
        self.calls = 0

    def count_call(self, *, draws_alike: bool) -> None:
        """Of `distribute`, `Run.backward` or a model. Only the run on N ranks knows `draws_alike`."""
        self.calls += 1
        if self.log.draws_differ_from is None and not draws_alike:
            self.log.draws_differ_from = self.calls

    def begin_pass(self, weights: Sequence[NamedTensor]) -> None:
        """Called before each forward pass that trains."""

    @abstractmethod
    def visit(self, point: ComparisonPoint, entries: Sequence[NamedTensor], comm: Communicator) -> None:
        """Called before `point` is added to the log."""

    @abstractmethod
    def is_done(self, optimizers: Sequence[Progress]) -> bool:
        """Whether to stop the script."""

    def _files(self, folder: Path) -> TensorFolder:
        return TensorFolder(folder, len(self.log.points))


def start_trial(folder: Path, role: str, steps: int) -> Trial:
    if role == "recorded":
        return RecordedTrial(folder / role, steps)
    if role == "replay":
        return ReplayTrial(folder / role, folder / "recorded")
    return NudgedTrial(folder / role, folder / "recorded", folder / "replay")


class RecordedTrial(Trial):
    """The run on N ranks."""

    def __init__(self, folder: Path, steps: int) -> None:
        super().__init__(folder)
        self._steps = steps
        self._before: dict[str, int] = {}
        """The checksums of the weights before the step that is under way."""

    def visit(self, point: ComparisonPoint, entries: Sequence[NamedTensor], comm: Communicator) -> None:
        files, sums, has_gradient = self._files(self.folder), {}, False
        for entry in entries:
            if entry.kind == "gradient" and entry.name not in self._before:
                self._before[entry.name] = checksum(full_tensor(entry.tensor))
            if (value := entry.value) is None:
                continue
            value = full_tensor(value)
            if comm.rank == 0:
                files.put(entry.name, value)
            if entry.kind == "weight":
                sums[entry.name] = checksum(value)
            has_gradient = has_gradient or (entry.kind == "gradient" and bool(value.any()))
        has_moved = any(self._before.get(name, after) != after for name, after in sums.items())
        gathered = comm.exchange([sums, has_gradient or has_moved], "shardwise check")
        all_sums, has_trained = zip(*gathered, strict=True)
        point.is_blank = point.kind != "start" and not any(has_trained)
        if point.kind == "weights":
            self._before.clear()
        point.drifted = [name for name in sums if any(each.get(name) != sums[name] for each in all_sums)]

    def is_done(self, optimizers: Sequence[Progress]) -> bool:
        return bool(optimizers) and (
            all(each.with_gradient >= self._steps and each.has_moved for each in optimizers)
            or any(each.steps - each.overflowed >= _MOST_STEPS_FACTOR * self._steps for each in optimizers)
        )


class ReplayTrial(Trial):
    """The run on one rank. It measures its gap to each recorded tensor, then takes that one for its own."""

    def __init__(self, folder: Path, recorded: Path) -> None:
        super().__init__(folder)
        self._recorded, self._recorded_log = recorded, RunLog.read(recorded)
        self._has_diverged = False

    def count_call(self, *, draws_alike: bool) -> None:
        super().count_call(draws_alike=self.calls + 1 != self._recorded_log.draws_differ_from)

    def visit(self, point: ComparisonPoint, entries: Sequence[NamedTensor], comm: Communicator) -> None:
        expected = next(iter(self._recorded_log.points[len(self.log.points) :]), None)
        if expected is None or expected.event != point.event:
            self._has_diverged = True
            return
        # Whether fp16 overflows depends on how the sums are split, so the runs may rightly disagree.
        compares = not (expected.overflowed or point.overflowed)
        # A script may accumulate over more calls on fewer ranks. Then only the gradients correspond.
        if compares and len(expected.losses) == len(point.losses) > 0:
            ours, theirs = (
                torch.tensor(m.losses, dtype=torch.float64, device="cpu") for m in (point, expected)
            )
            point.gaps.append(self._measure("loss", "loss", ours, theirs))
        files = self._files(self._recorded)
        for entry in entries:
            recorded, value = files.get(entry.name), entry.value
            if compares and not (recorded is None and value is None):
                # No gradient is as good as zeros here. If the optimizer minds, the weights will show it.
                ours = torch.zeros_like(full_tensor(entry.tensor)) if value is None else full_tensor(value)
                theirs = torch.zeros_like(ours) if recorded is None else recorded
                point.gaps.append(self._measure(entry.kind, entry.name, ours, theirs))
            if entry.kind == "gradient" and not compares:
                entry.tensor.grad = None if recorded is None else torch.zeros_like(entry.tensor)
            if recorded is not None and entry.value is not None and not entry.value.is_sparse:
                overwrite(entry.value, self._adopted(entry, recorded))

    def is_done(self, optimizers: Sequence[Progress]) -> bool:
        return self._has_diverged or (
            self._recorded_log.was_stopped and len(self.log.points) == len(self._recorded_log.points)
        )

    def _measure(self, kind: Kind, name: str, ours: Tensor, theirs: Tensor) -> Gap:
        self._files(self.folder).put(f"{kind} {name}", sketch(ours))
        return measure(kind, name, ours, theirs)

    def _adopted(self, entry: NamedTensor, recorded: Tensor) -> Tensor:
        return recorded


class NudgedTrial(ReplayTrial):
    """Another run on one rank, with errors like rounding's put in. Its gaps are to the first such run.

    Each pass gets nudged weights, and each optimizer step true weights and nudged gradients.
    """

    seed = 1 << 32  # Other draws count as noise too, since N ranks would make other draws.

    def __init__(self, folder: Path, recorded: Path, replay: Path) -> None:
        super().__init__(folder, recorded)
        self._replay_folder, self._replay_log = replay, RunLog.read(replay)
        self._generator = torch.Generator().manual_seed(0)
        self._true_weights = TensorFolder(folder, -1)
        self._nudged: list[NamedTensor] = []

    def begin_pass(self, weights: Sequence[NamedTensor]) -> None:
        if self._nudged:
            return
        for entry in weights:
            if (dtype := dtype_name(entry.tensor.dtype)) in ROUNDING:
                self._true_weights.put(entry.name, true := full_tensor(entry.tensor))
                by = ROUNDING[coarsest(self._replay_log.precision, dtype)].nudge
                overwrite(entry.tensor, nudged(true, by, self._generator))
                self._nudged.append(entry)

    def visit(self, point: ComparisonPoint, entries: Sequence[NamedTensor], comm: Communicator) -> None:
        while self._nudged:
            entry = self._nudged.pop()
            if (true := self._true_weights.get(entry.name)) is not None:
                overwrite(entry.tensor, true)
        super().visit(point, entries, comm)

    def _measure(self, kind: Kind, name: str, ours: Tensor, theirs: Tensor) -> Gap:
        ours = sketch(ours)
        first = self._files(self._replay_folder).get(f"{kind} {name}")
        return measure(kind, name, ours if first is None else first, ours)

    def _adopted(self, entry: NamedTensor, recorded: Tensor) -> Tensor:
        if entry.kind != "gradient":
            return recorded
        dtype = coarsest(self._replay_log.step_precision, dtype_name(recorded.dtype))
        return nudged(recorded, ROUNDING[dtype].nudge, self._generator)
