"""Checks an operator's claims on all its samples."""

import enum
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Generator

from shardwise._torch.operators import Operator
from shardwise._torch.validation import dtensor_has_rule, quietly
from shardwise._utils.wording import first_line
from shardwise.errors import UsageError
from shardwise.layout import Mesh, Replicate
from shardwise.rules.call import mapped, name_of
from shardwise.rules.registry import find, registered
from shardwise.rules.strategy import Strategy, layouts
from shardwise.validate.claims import Claims, UnclaimedSearch, dtensor_claims, kind_of, rule_claims
from shardwise.validate.samples import NEEDS_GPU, cpu_attention_kernels, parts_of, samples_for
from shardwise.validate.trial import ERRATIC_ON_NAN, Sample, Trial, trials

# --- Results ---


class Status(enum.StrEnum):
    VALIDATED = "validated"
    INCORRECT = "incorrect"
    STAND_IN = "stand-in"  # the kernel needs a GPU, so its definition ran in its place
    NOTHING_CLAIMED = "nothing claimed"  # it ran, but only replicated
    NOT_RUN = "not run"
    NO_RULE = "no rule"  # a part of a composite function


@dataclass(frozen=True)
class Counterexample:
    """A claim that is false, on the smallest sample that shows it."""

    strategy: str
    call: str
    problem: str
    ranks: int = 0  # none if the rule itself failed
    pieces: list[list[Any]] = field(default_factory=list)  # of each operand, on each rank
    expected: Any = None
    got: Any = None


@dataclass(frozen=True)
class Missing:
    """A strategy that held on every sample that is claimed alike, but is not claimed itself."""

    strategy: str
    call: str
    kind: str | None  # why it may be left out, as a `claims.Omission`


@dataclass
class RuleReport:
    operator: str
    rule: str = ""  # for one of the samples
    samples: int = 0
    correct: int = 0  # pairs of a sample and a claimed strategy other than the replicated one
    incorrect: list[Counterexample] = field(default_factory=list)
    missing: list[Missing] = field(default_factory=list)
    stand_in: bool = False
    ruled: bool = True
    note: str = ""

    @property
    def status(self) -> Status:
        if not self.ruled:
            return Status.NO_RULE
        if self.incorrect:
            return Status.INCORRECT
        if not self.samples:
            return Status.NOT_RUN
        if not self.correct:
            return Status.NOTHING_CLAIMED
        return Status.STAND_IN if self.stand_in else Status.VALIDATED

    def to_json(self) -> dict[str, Any]:
        return {
            "status": str(self.status),
            "rule": self.rule,
            "samples": self.samples,
            "correct": self.correct,
            "incorrect": [{k: mapped(_number, v) for k, v in asdict(c).items()} for c in self.incorrect],
            "missing": [asdict(missing) for missing in self.missing],
            "note": self.note,
        }


def _number(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number."""
    unusual = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if unusual else value


# --- Checking ---


def select(names: Sequence[str] = (), *, dtensor: bool = False) -> list[Operator]:
    """The operators that `names` mean, or all that have a rule of ours.

    A function that torch composes of other operators, as it does `nanmean`, means all those, with a
    rule or without.
    """
    ruled = dtensor_has_rule if dtensor else registered().__contains__
    chosen = [] if names else sorted(filter(ruled, registered()), key=name_of)
    for name in names:
        found = find(name)
        meant = list(filter(ruled, found))
        if not meant and found[0].namespace == "aten":
            parts = parts_of(name_of(found[0]).partition(".")[0])
            if parts.isdisjoint(found) and any(map(ruled, parts)):
                meant = sorted(parts, key=name_of)
        if not meant and dtensor:
            raise UsageError(
                f"DTensor has no rule for {name} that can be checked. Leave out --dtensor for ours."
            )
        if not meant:
            raise UsageError(
                f"{name} has no rule, so a graph decomposes it or runs it whole on every rank. "
                f"Give it one with shardwise.rules.register, in a file that --load names."
            )
        chosen += meant
    return list(dict.fromkeys(chosen))


def check(op: Operator, *, dtensor: bool = False) -> RuleReport:
    """Runs every claim of an operator's rule, ours or with `dtensor` torch's, and looks for more."""
    if not (dtensor_has_rule(op) if dtensor else op in registered()):
        return RuleReport(name_of(op), ruled=False, note="No rule, so a graph decomposes or replicates it.")
    return quietly(lambda: _check(op, dtensor))


@torch.no_grad()
def _check(op: Operator, dtensor: bool) -> RuleReport:
    samples = samples_for(op)
    with cpu_attention_kernels([op]):
        return _report(op, samples, dtensor)


def _report(op: Operator, samples: list[Sample], dtensor: bool) -> RuleReport:
    report = RuleReport(name_of(op), stand_in=op in NEEDS_GPU)
    generator = Generator().manual_seed(zlib.crc32(report.operator.encode()))
    cases: list[tuple[Sample, Claims]] = []
    wrong: dict[str, Counterexample] = {}  # samples come smallest first, so the first of each is kept
    for sample in samples:
        try:
            claims = dtensor_claims(sample.call) if dtensor else rule_claims(sample.call)
        except Exception as error:
            wrong.setdefault("", Counterexample("the rule raised", str(sample.call), first_line(error)))
            continue
        if claims is None:
            continue
        cases.append((sample, claims))
        # DTensor promises nothing about strides, so only our rules meet unusual ones.
        each = list(trials(sample, generator, strides=not dtensor))
        for strategy, counterexample in _verdicts(claims, each).items():
            if counterexample:
                wrong.setdefault(str(strategy), counterexample)
            elif set(strategy.placements) - {Replicate()}:
                report.correct += 1

    missing: dict[tuple[str, str | None], Missing] = {}
    for sample, claims, strategy in UnclaimedSearch(cases, generator).unclaimed():
        found = Missing(str(strategy), str(sample.call), kind_of(sample, strategy, claims))
        missing.setdefault((found.strategy, found.kind), found)
    report.samples, report.incorrect, report.missing = len(cases), [*wrong.values()], [*missing.values()]
    if cases and not dtensor:
        sample, claims = cases[len(cases) // 2]
        report.rule = f"{sample.call}: {claims.key}"
    report.note = _note(report, len(samples))
    return report


def _note(report: RuleReport, samples: int) -> str:
    if not samples:
        return "No sample runs here. Give some: register(op, rule, samples=[(x, y), ...])."
    if report.status is Status.NOT_RUN:
        return "The rule covers none of the samples."
    if report.stand_in:
        return "Needs a GPU. Shapes come from its meta kernel, and values from a CPU stand-in."
    if report.operator in ERRATIC_ON_NAN:
        return "Checked without NaN, on which torch's vectorised and scalar loops disagree."
    return ""


def _verdicts(claims: Claims, each: list[Trial]) -> dict[Strategy, Counterexample | None]:
    """Each claimed strategy, with what refutes it if anything does."""
    verdicts: dict[Strategy, Counterexample | None] = {}
    for ranks, claimed in claims.strategies.items():
        for strategy in claimed:
            if not verdicts.get(strategy):
                verdicts[strategy] = _refute(strategy, claims, each, Mesh.of(ranks=ranks))
    return verdicts


def _refute(strategy: Strategy, claims: Claims, each: list[Trial], mesh: Mesh) -> Counterexample | None:
    calls = claims.calls(strategy, mesh)
    inputs, outputs = layouts([strategy])
    for trial in each:
        if failure := trial.failure(calls, inputs, outputs, mesh):
            return Counterexample(
                str(strategy),
                str(trial.call),
                failure.problem,
                mesh.size,
                [[piece.tolist() for piece in pieces] for pieces in trial.pieces(inputs, mesh)],
                *(None if tensor is None else tensor.tolist() for tensor in (failure.expected, failure.got)),
            )
    return None
