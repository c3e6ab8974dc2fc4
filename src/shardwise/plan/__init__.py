"""What is sharded, and over which ranks."""

from shardwise.plan.plan import (
    PIPELINE,
    ParamLayout,
    Plan,
    Prediction,
    Scope,
    Solver,
    pipeline_ranks,
    stage_mesh,
)

__all__ = ["PIPELINE", "ParamLayout", "Plan", "Prediction", "Scope", "Solver", "pipeline_ranks", "stage_mesh"]
