"""What is sharded, and over which ranks."""

from shardwise.plan.plan import PIPELINE, Plan, Prediction, Rest, Scope, Solver, pipeline_ranks, stage_mesh

__all__ = ["PIPELINE", "Plan", "Prediction", "Rest", "Scope", "Solver", "pipeline_ranks", "stage_mesh"]
