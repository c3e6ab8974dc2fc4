"""The names of an export's files, which are those that Hugging Face's libraries look for."""

import re

MODEL, DIFFUSERS = STEMS = ("model", "diffusion_pytorch_model")
"""How the names of a model's weights begin."""
CONFIG, GENERATION_CONFIG = CONFIGS = ("config.json", "generation_config.json")
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
BASE = "base"
"""The subfolder for an adapter's base model. Beside the adapter, it would pass for the trained model."""
VALUES, TENSORS_IN_VALUES = "extra_state.json", "extra_state.safetensors"

_LOADED = "|".join([*STEMS, "pytorch_model", "adapter_model", "consolidated"])
WEIGHTS = re.compile(
    rf"({_LOADED})(\.safetensors)?(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)|extra_state\.safetensors"
)
"""The weights that loaders take from a folder unless they are asked for others."""
ENTRY_POINTS = re.compile(
    rf"({_LOADED})\.(safetensors|bin)\.index\.json|adapter_config\.json|extra_state\.json"
)
"""The files by which loaders find weights."""
