"""`run.generate`.

The model's own `generate` runs on global tensors. So its sampling, beams and stopping are one device's, while
the decoder runs as a local block, with a cache of this rank's rows.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardwise._torch.tree import is_opaque, map_leaves
from shardwise.eager.steps import EagerSteps
from shardwise.engine.batch_tensor import BatchTensor, global_tensors
from shardwise.engine.gathered import unsharded_model
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from shardwise.graph.execute.steps import GraphSteps


def generate(steps: "EagerSteps | GraphSteps", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    engine, splitter = steps.engine, steps.splitter
    model: Any = engine.state.model
    if not hasattr(model, "generate"):
        raise UsageError(f"{type(model).__name__} has no generate. Write the loop in run.predict's function.")
    if engine.is_gathered:  # The ranks may be acting alone.
        return model.generate(*_whole(args), **_whole(kwargs))
    given = dict([*enumerate(args), *kwargs.items()])
    batch = {key: each for key, each in given.items() if isinstance(each, Tensor) and each.ndim > 1}
    if steps.is_global and not global_tensors(batch):
        make_global = splitter.split if splitter.is_alike(batch) else splitter.join
        batch = make_global(batch, "run.generate")

    def call(rows: dict[Any, Tensor]) -> Any:
        values = list((given | rows).values())
        return model.generate(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    if isinstance(steps, EagerSteps):
        with (
            steps.inference("generate()", is_global=steps.is_global or bool(global_tensors(batch))),
            steps.engine.forward(),
        ):
            return _whole(call(batch))
    with (
        unsharded_model(engine, "generate()"),
        steps.eagerly("generate()"),
    ):  # A graph cannot decide when to stop.
        return call(_whole(batch))


def _whole(value: Any) -> Any:
    """A cache stays as it is, since it is large and can be passed back."""
    return map_leaves(
        lambda each: each.full_tensor() if isinstance(each, BatchTensor) else each, value, is_opaque
    )
