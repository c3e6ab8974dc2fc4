"""What checking one operator finds."""

import enum
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwise.rules.call import mapped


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
    """A strategy that held on every sample of its form, but is not claimed."""

    strategy: str
    call: str
    kind: str | None  # why it may be left out, as one of `kinds.KINDS`


@dataclass
class Report:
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
