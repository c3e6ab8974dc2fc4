"""What modules keep through `get_extra_state` and `set_extra_state`."""

from typing import Any

from torch import nn

from shardwise._torch.compiling import plain_name
from shardwise.init.files import WeightFiles, read_whole

EXTRA = "_extra_state"


def owners_of_extras(model: nn.Module) -> dict[str, nn.Module]:
    """By their keys in the `state_dict()`."""
    return {
        plain_name(f"{path}.{EXTRA}".lstrip(".")): module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def read_extras(model: nn.Module, files: WeightFiles) -> list[tuple[nn.Module, Any]]:
    """Each module for which the files have extra state, with that state."""
    if not (owners := owners_of_extras(model)):
        return []
    values = files.other_values()
    values |= {key: read_whole(entry) for key, entry in files.entries.items() if key in owners}
    return [(module, values[key]) for key, module in owners.items() if key in values]
