"""For a framework whose step calls a model's children, and reads its parameters, outside any `forward`."""

from collections.abc import Callable
from typing import Any

from shardwise.eager.engine import EagerEngine
from shardwise.run.run import Run


def is_data_parallel(run: Run) -> bool:
    return isinstance(run._engine, EagerEngine)


def as_forward(run: Run, step: Callable[[], Any]) -> Any:
    """Runs `step` in one pass, where each child that it calls would open its own. See [Note: passes]."""
    engine = run._engine
    assert isinstance(engine, EagerEngine)
    return engine.in_a_pass(engine.state.model, step)
