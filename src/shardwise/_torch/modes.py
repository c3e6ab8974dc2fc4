"""The `TorchFunctionMode`s that are in force."""

from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext


def function_modes() -> list[TorchFunctionMode]:
    """From the outermost inwards, without the one that `torch.device` enters."""
    return [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
