"""All that can be said against a request without its model. Torch is not needed for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwise import cost
from shardwise.errors import UsageError
from shardwise.layout import Mesh
from shardwise.plan import PIPELINE
from shardwise.planner.meshes import check_devices, parse_mesh

PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_SMALLEST_BUDGET = 1024


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `solve`, which says what they mean."""

    mesh: str | Sequence[int] | None
    devices: int | None
    memory: str | int | None
    precision: str | None
    optimizer_states: int
    pins: Mapping[str, str] | None
    inputs: str | None
    micro_batches: int | None
    recompute: bool | None
    schedule: str | None
    cuts: Sequence[str] | None
    seeded: bool | None
    radius: int | None
    relax: bool

    def __post_init__(self) -> None:
        if (self.mesh is None) == (self.devices is None):
            raise UsageError("Give either a mesh, such as 32x8, or a number of devices to search meshes for.")
        if self.devices is not None:
            check_devices(self.devices)
            if self.pins or self.inputs:
                raise UsageError("A pin has one placement for each axis, so it needs a mesh. Give one.")
        if self.precision is not None and self.precision not in PRECISIONS:
            raise UsageError(f"Unknown precision {self.precision!r}. Use one of {', '.join(PRECISIONS)}.")
        for name, least in (("micro_batches", 1), ("radius", 0), ("optimizer_states", 0)):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < least):
                raise UsageError(f"{name} must be a whole number, at least {least}, not {value!r}.")
        if self.seeded is False and self.radius is not None:
            raise UsageError("A radius is for a seeded search. Drop it, or do not ask for a full search.")
        for name in ("recompute", "seeded", "relax"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise UsageError(f"{name} must be True or False, not {value!r}.")
        if self.cuts is not None and not _is_list_of_names(self.cuts):
            raise UsageError(
                f"cuts must be a list of modules' names, such as ['layers.8'], not {self.cuts!r}."
            )
        if not isinstance(self.pins, Mapping | None):
            raise UsageError(
                f"pins must map globs to layouts, as in {{'*.weight': 'S0'}}, not {self.pins!r}."
            )
        for layout in ("" if self.inputs is None else self.inputs, *(self.pins or {}).values()):
            if not isinstance(layout, str | list | tuple):
                raise UsageError(f"A layout is text, such as 'S0' or 'R,S1', not {layout!r}.")
        if (mesh := self.given_mesh) and (self.schedule or self.cuts) and mesh.names[0] != PIPELINE:
            raise UsageError(f"The mesh {mesh} has no pipeline to schedule or cut. Give it an axis named pp.")
        if (budget := self.budget) and budget < _SMALLEST_BUDGET and not str(self.memory)[-1].isalpha():
            raise UsageError(f"A memory of {self.memory} would be in bytes. Give a unit, as in {budget}GiB.")

    @property
    def given_mesh(self) -> Mesh | None:
        if self.mesh is None:
            return None
        return parse_mesh(
            "x".join(map(str, self.mesh)) if isinstance(self.mesh, tuple | list) else str(self.mesh)
        )

    @property
    def budget(self) -> int | None:
        return None if self.memory is None else cost.parse_bytes(self.memory)


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
