"""What a run of the script logs, and how the logs tell rounding from a fault. It imports no torch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from msgspec import msgpack

from shardwise._utils.units import plural
from shardwise.errors import ShardwiseError

# --- The log of a run ---


Role = Literal["recorded", "replay", "nudged"]
Kind = Literal["loss", "gradient", "weight", "buffer"]

MOST_PASSES = 1024
"""Backward passes without an optimizer step, after which none is expected."""


class Undecided(ShardwiseError):
    """The check could not be made."""


@dataclass
class Gap:
    """How far a value on one rank lies from another run's. All three measures are 2-norms."""

    kind: Kind
    name: str
    dtype: str
    distance: float
    size: float
    other_size: float
    is_finite: bool = True


@dataclass
class ComparisonPoint:
    """Where the runs are compared: after `distribute`, or on either side of an optimizer step."""

    kind: Literal["start", "gradients", "weights"]
    step: str = ""
    optimizer: str = ""
    losses: list[float] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """How many rows each rank fed its model since the last step. A global batch counts as rank 0's."""
    digest: int = 0
    """Of those rows, in whatever order and on whichever rank."""
    order: int = 0
    """A digest of rank 0's rows in their order."""
    rates: list[float] = field(default_factory=list)
    overflowed: bool = False
    is_blank: bool = False
    """Whether, on N ranks, all the gradients are zero or missing, or the step moved no weight."""
    drifted: list[str] = field(default_factory=list)
    """The parameters on whose values the ranks disagree among themselves."""
    gaps: list[Gap] = field(default_factory=list)

    @property
    def event(self) -> str:
        return {
            "start": "calls sw.distribute",
            "gradients": f"has the gradients for {self.step}",
            "weights": f"finishes {self.step}",
        }[self.kind]


@dataclass
class RunLog:
    """What a run of the script tells the command."""

    points: list[ComparisonPoint] = field(default_factory=list)
    was_stopped: bool = False
    """By the check. Otherwise the script came to its own end."""
    backend: str | None = None
    precision: str = "float64"
    """The coarsest type that the models were seen to compute in."""
    step_precision: str = "float64"
    """Likewise for the optimizers."""
    is_seeded: bool = True
    draws_differ_from: int | None = None
    """The call from which N ranks cannot draw what one does, so that dropout is off. See [Note: draws]."""
    has_dropout: bool = False
    """Whether there was any to turn off."""
    has_local_loss: bool = False
    """Whether each rank computed the loss of its own rows."""
    has_plain_loop: bool = False
    """Whether the script called `backward` on such a loss itself."""
    has_sync_policy: bool = False
    has_local_statistics: bool = False
    """Whether a BatchNorm would see only its own rank's rows."""
    batch_norm: str | None = None
    """The first that ran in training mode."""
    idle_optimizers: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        """Call it after each point: it writes only the last."""
        (folder / f"{len(self.points) - 1:09}.point").write_bytes(msgpack.encode(self.points[-1]))
        (folder / "log").write_bytes(msgpack.encode(replace(self, points=[])))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "log").exists():
            return cls()
        points = [
            msgpack.decode(path.read_bytes(), type=ComparisonPoint) for path in sorted(folder.glob("*.point"))
        ]
        return replace(msgpack.decode((folder / "log").read_bytes(), type=cls), points=points)


# --- The verdict ---


@dataclass(frozen=True)
class Tolerance:
    """What to expect of a floating-point type. All but the margin are relative errors."""

    computed: float
    """So small an error in a loss, gradient or buffer is rounding, with no need to measure."""
    stepped: float
    """Likewise in a weight, after a step from equal weights and gradients."""
    nudge: float
    """In the wide types, far more than rounding: if that flips a ReLU, the nudge should flip one too."""
    margin: float
    """How many times the nudge's effect still counts as rounding."""
    most: float
    """Beyond this, a step's gradients cannot be said to agree, whatever the nudge did."""


ROUNDING = {  # The coarsest last.
    "float64": Tolerance(1e-12, 2e-15, 2**-46, 8, 0.01),
    "float32": Tolerance(2e-5, 1e-6, 2**-17, 8, 0.01),
    "float16": Tolerance(1e-3, 2e-4, 2**-10, 3, 0.1),
    "bfloat16": Tolerance(8e-3, 2e-3, 2**-7, 3, 0.2),
}

_MOST_ALLOWANCE = 0.5
"""An allowance of this much of the gradients would let any fault through."""
_NEGLIGIBLE = 1e-7
"""Of all a step's gradients. One that is zero on paper is all rounding, and may be exactly 0 in two runs."""
_OTHER_START = 0.01
"""First values are computed, as by `orthogonal_`, so they may differ a little with the number of threads."""


@dataclass
class StepComparison:
    """The gradients and then the weights of one optimizer step, on N ranks and on one."""

    many: list[ComparisonPoint] = field(default_factory=list)
    one: list[ComparisonPoint] = field(default_factory=list)
    faults: list[Gap] = field(default_factory=list)
    rates_differ: bool = False
    """Early in a warm-up, the whole step may be smaller than a weight's rounding."""
    allowance: float = 0.0
    """The relative error that would have passed in the gradients, taken as one vector."""

    @property
    def name(self) -> str:
        return self.one[0].step

    @property
    def optimizer(self) -> str:
        return self.one[0].optimizer

    @property
    def overflowed(self) -> bool:
        return self.many[0].overflowed or self.one[0].overflowed

    @property
    def counts(self) -> bool:
        """Whether it had a gradient to compare. Zeros agree whatever is wrong."""
        return any(gap.size for gap in self.gaps("gradient"))

    @property
    def has_moved(self) -> bool:
        return any(point.kind == "weights" and not point.is_blank for point in self.many)

    @property
    def drifted(self) -> list[str]:
        """Only rank 0's weights are compared with one rank's, so the others' must equal them."""
        return [name for point in self.many for name in point.drifted]

    @property
    def differs(self) -> bool:
        return bool(self.faults or self.drifted or self.rates_differ)

    def gaps(self, kind: str) -> list[Gap]:
        return [gap for point in self.one for gap in point.gaps if gap.kind == kind]


@dataclass
class Verdict:
    ranks: int
    many: RunLog
    one: RunLog
    steps: list[StepComparison]
    """Up to the first that differs."""
    divergence: tuple[str, str] | None = None
    """If the script did something else on N ranks than on one, what each did."""
    other_start: Gap | None = None
    """The first tensor to which `distribute` gave other values on N ranks than on one."""
    has_random_start: bool = False
    """Whether two runs on one rank started from other values too, so that the ranks are not to blame."""

    @property
    def differs(self) -> bool:
        return bool(self.divergence or self.other_start or self.steps[-1].differs)


def relative(gaps: Iterable[Gap]) -> float:
    """The error of several tensors taken as one."""
    gaps = list(gaps)
    distance, size = math.hypot(*(gap.distance for gap in gaps)), math.hypot(*(gap.size for gap in gaps))
    return distance / size if size else math.inf if distance else 0.0


def needs_noise(one: RunLog) -> bool:
    return any(gap.distance > _tiny(gap, one) for point in one.points for gap in point.gaps)


def judge(ranks: int, many: RunLog, one: RunLog, nudged: RunLog | None) -> Verdict:
    """`one` has its gaps to `many`, and `nudged` its gaps to `one`."""
    if nudged and _events(nudged) != _events(one):
        raise Undecided(f"Two runs on one rank took different steps. {_REPEAT}")
    noise = _noise(nudged or RunLog())
    verdict = Verdict(ranks, many, one, [])
    for place, (theirs, ours) in enumerate(itertools.zip_longest(many.points, one.points)):
        step = verdict.steps[-1] if verdict.steps else None
        if step and step.differs and not (ours and ours.step == step.name):
            break
        if theirs is None or ours is None or theirs.event != ours.event:
            verdict.divergence = theirs.event if theirs else "ends", ours.event if ours else "ends"
            break
        if ours.kind == "start":
            unrepeatable = {gap.name for gap in _far_apart(nudged.points[place])} if nudged else set()
            verdict.has_random_start |= bool(unrepeatable)
            verdict.other_start = next((g for g in _far_apart(ours) if g.name not in unrepeatable), None)
            if verdict.other_start:
                break
            continue
        if step is None or step.name != ours.step:
            verdict.steps.append(step := StepComparison())
        step.many.append(theirs)
        step.one.append(ours)
        _judge_point(step, one, noise, nudged.points[place] if nudged else None)
    if not verdict.differs:
        for optimizer in dict.fromkeys(step.optimizer for step in verdict.steps):
            _require_training([step for step in verdict.steps if step.optimizer == optimizer])
    return verdict


def _require_training(steps: list[StepComparison]) -> None:
    """Of one optimizer. Two runs that train nothing agree, but that is no pass."""
    scope = f"{plural(len(steps), 'step')} of {steps[0].optimizer}"
    if not any(step.gaps("gradient") for step in steps):
        raise Undecided(
            f"No step had gradients to compare, in {scope}: they were missing, or overflowed in fp16. "
            "Call backward before optimizer.step, or pass more --steps."
        )
    if not any(step.counts for step in steps):
        raise Undecided(
            f"Every gradient was zero in {scope}, on one rank too, so nothing was trained or compared. "
            "See that the loss depends on the weights, and that nothing clears the gradients between "
            "backward and optimizer.step. If its training starts later, pass more --steps."
        )
    if not any(step.counts and step.has_moved for step in steps):
        raise Undecided(
            f"No gradient moved a weight in {scope}, so nothing was trained. The learning rate is "
            f"{steps[-1].many[0].rates}: see that it is large enough for the weights' type, and that its "
            "scheduler is stepped. If it warms up slowly, pass more --steps."
        )


def _far_apart(start: ComparisonPoint) -> list[Gap]:
    return [gap for gap in start.gaps if gap.distance > _OTHER_START * gap.size]


def _judge_point(
    step: StepComparison, one: RunLog, noise: dict[tuple[str, str], float], nudged: ComparisonPoint | None
) -> None:
    ours = step.one[-1]
    rates = itertools.zip_longest(step.many[0].rates, step.one[0].rates, fillvalue=math.inf)
    step.rates_differ = not all(
        math.isclose(*pair, rel_tol=ROUNDING[one.precision].computed) for pair in rates
    )
    gradients = [gap for gap in ours.gaps if gap.kind == "gradient"]
    total = math.hypot(*(gap.size for gap in gradients))

    def allowed(gap: Gap) -> float:
        floor = _NEGLIGIBLE * total if gap.kind == "gradient" else 0.0
        return max(_tiny(gap, one), floor, _rounding(gap, one).margin * noise.get((gap.kind, gap.name), 0.0))

    is_first = not step.faults
    step.faults += [gap for gap in ours.gaps if gap.distance > allowed(gap)]
    if not (gradients and is_first):
        return
    if not step.faults and not all(gap.is_finite for gap in gradients):
        raise Undecided(f"The gradients of {step.name} are NaN or infinite on one rank too. Mend that first.")
    step.allowance = math.hypot(*map(allowed, gradients)) / total if total else 0.0
    if nudged is None:
        return
    rounding = ROUNDING[one.precision]
    moved = relative(gap for gap in nudged.gaps if gap.kind == "gradient")
    if moved * rounding.margin > _MOST_ALLOWANCE or (not step.faults and relative(gradients) > rounding.most):
        raise Undecided(
            f"At {step.name}, two runs on one rank differ from each other by {moved:.0%} of the gradients, "
            f"which would hide a fault. {_why_noisy(one, ours, nudged)}"
        )


_REPEAT = (
    "Seed what the check cannot, such as numpy.random.default_rng() or the order of a set, "
    "and let the script read nothing that an earlier run wrote."
)


def _why_noisy(one: RunLog, ours: ComparisonPoint, nudged: ComparisonPoint) -> str:
    if ours.digest != nudged.digest:
        return f"They got different data. {_REPEAT}"
    draws = "the model draws random numbers other than dropout: turn those off for the check."
    if one.draws_differ_from is None:
        draws = "the model draws from a generator that the check cannot seed: seed it."
    if one.precision in ("float16", "bfloat16"):
        return f"Check in fp32, as {one.precision} may be too coarse. Or {draws}"
    return f"Most likely {draws} Or it magnifies rounding: try model.double()."


def _noise(nudged: RunLog) -> dict[tuple[str, str], float]:
    """The most that the nudge moved each tensor in any step. One draw may be small by chance."""
    noise: dict[tuple[str, str], float] = defaultdict(float)
    for gap in (gap for point in nudged.points if point.kind != "start" for gap in point.gaps):
        if math.isfinite(gap.distance):
            noise[gap.kind, gap.name] = max(noise[gap.kind, gap.name], gap.distance)
    return noise


def _events(log: RunLog) -> list[str]:
    return [point.event for point in log.points]


def _rounding(gap: Gap, one: RunLog) -> Tolerance:
    if gap.kind == "weight" and gap.dtype in ROUNDING:
        return ROUNDING[gap.dtype]
    return ROUNDING[coarsest(one.precision, gap.dtype)]


def _tiny(gap: Gap, one: RunLog) -> float:
    if gap.dtype not in ROUNDING:  # Counters and flags are exact.
        return 0.0
    rounding = _rounding(gap, one)
    return gap.size * (rounding.stepped if gap.kind == "weight" else rounding.computed)


def coarsest(*dtypes: str) -> str:
    return next(name for name in reversed(ROUNDING) if name in dtypes)
