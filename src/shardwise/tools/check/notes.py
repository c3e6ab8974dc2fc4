"""What a run of the script tells the command, which imports no torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from shardwise.errors import ShardwiseError

Role = Literal["recorded", "following", "nudged"]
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
class Moment:
    """A point at which the runs are compared: after `distribute`, or on either side of an optimizer step."""

    kind: Literal["start", "gradients", "weights"]
    step: str = ""
    optimizer: str = ""
    losses: list[float] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """How many rows each rank fed its model since the last step."""
    digest: int = 0
    """Of those rows, in whatever order and on whichever rank."""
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
class Notes:
    moments: list[Moment] = field(default_factory=list)
    was_stopped: bool = False
    """By the check. Otherwise the script came to its own end."""
    backend: str | None = None
    precision: str = "float64"
    """The coarsest type that the models were seen to compute in."""
    step_precision: str = "float64"
    """Likewise for the optimizers."""
    is_seeded: bool = True
    has_dropout: bool = False
    has_plain_loop: bool = False
    has_sync_policy: bool = False
    has_local_statistics: bool = False
    """Whether a BatchNorm would see only its own rank's rows."""
    batch_norm: str | None = None
    """The first that ran in training mode."""
    idle_optimizers: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        """Call it after each moment: it writes only the last."""
        count = len(self.moments)
        (folder / f"{count - 1}.json").write_text(json.dumps(asdict(self.moments[-1])))
        (folder / "notes.json").write_text(json.dumps(vars(self) | {"moments": count}))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / "notes.json").exists():
            return cls()
        notes = json.loads(path.read_text())
        moments = [json.loads((folder / f"{place}.json").read_text()) for place in range(notes["moments"])]
        for moment in moments:
            moment["gaps"] = [Gap(**gap) for gap in moment["gaps"]]
        return cls(**notes | {"moments": [Moment(**moment) for moment in moments]})
