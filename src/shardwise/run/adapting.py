"""What `recompute` and `batch_norm` ask of the model's modules under a data-parallel strategy."""

import warnings

from torch import nn

from shardwise.drivers.hooks import HookDriver
from shardwise.drivers.norms import find_norms
from shardwise.drivers.recomputing import recomputable_blocks
from shardwise.errors import ShardwiseWarning
from shardwise.run.arguments import Options


def adapt(driver: HookDriver, options: Options) -> None:
    model, ranks = driver.store.model, driver.store.axes.everyone.world_size
    norms = {} if options.batch_norm == "local" else find_norms(model)
    asked = {
        norm: name for norm, name in norms.items() if options.batch_norm or isinstance(norm, nn.SyncBatchNorm)
    }
    if ranks > 1:
        driver.use_global_statistics(asked)
    if norms and (options.micro_batches or 1) > 1:
        _warn(
            f"{next(iter(norms.values()))} is a BatchNorm, whose statistics will be those of a micro-batch. "
            "For the single-device result drop micro_batches=. To accept this, pass batch_norm='local'."
        )
    elif ranks > 1 and (local := [name for norm, name in norms.items() if norm not in asked]):
        _warn(
            f"{local[0]} is a BatchNorm, which will see only its own rank's rows. For the single-device "
            "result pass batch_norm='global'. To accept this, pass batch_norm='local'."
        )
    for name, module in model.named_modules() if ranks > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            _warn(
                f"{name or 'The model'} has max_norm, so each rank rewrites the rows that it looks up, and "
                "their weights drift apart. Drop max_norm, and call renorm_ on the weight after each step."
            )
    if options.recompute:
        driver.recompute(blocks := recomputable_blocks(model))
        if not blocks:
            _warn("recompute=True saves nothing, since the model has no blocks. Group its layers in modules.")


def _warn(text: str) -> None:
    warnings.warn(text, ShardwiseWarning, stacklevel=4)
