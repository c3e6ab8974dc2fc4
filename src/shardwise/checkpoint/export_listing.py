"""What a model's export consists of. A checkpoint holds it, so that it can be exported without the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from shardwise.checkpoint import export_names as names
from shardwise.checkpoint.conversions import Steps

_REQUIRED = ("keys", "left_out", "configs")


@dataclass
class Listing:
    keys: dict[str, str] = field(default_factory=dict)
    """For each key in the model's files, a tensor's name. Tied keys share one, and each gets a copy."""
    left_out: list[str] = field(default_factory=list)
    """The keys of its `state_dict()` whose values are not tensors."""
    configs: dict[str, str] = field(default_factory=dict)
    """The text of the files that `from_pretrained` needs."""
    stem: str = names.MODEL
    conversions: Steps | None = None
    """If the keys are those of transformers' `save_pretrained`, the steps that make some of their tensors."""
    adapter: dict[str, str] = field(default_factory=dict)
    """As `keys`, for a PEFT adapter. `keys` and `configs` are then its base's."""
    adapter_config: dict[str, Any] = field(default_factory=dict)
    """With an obstacle, only the name of the base."""
    pretrained: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each tensor that an adapter needs of its base, the file and key from which `from_pretrained` would
    take it. If they are all equal, the base need not be written."""
    obstacle: str = ""
    """What keeps a PEFT model from being exported as an adapter."""
    faults: list[str] = field(default_factory=list)
    """What will be wrong with the export, and why."""
    sources: list[str] = field(default_factory=list)
    """The files and folders whose weights the run started from."""

    def as_json(self) -> dict[str, Any]:
        defaults = vars(Listing())
        return {key: value for key, value in vars(self).items() if key in _REQUIRED or value != defaults[key]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """No file's name is taken from `saved`, which may come from anywhere."""
        listing = cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})
        listing.configs = {name: listing.configs[name] for name in names.CONFIGS if name in listing.configs}
        if listing.stem not in names.STEMS:
            raise ValueError(f"{listing.stem!r:.40} is no name for weights")
        return listing
