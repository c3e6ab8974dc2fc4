"""A captured step as plain data, which the planner prices and the ranks run."""

from shardwise.graph.ir.build import build_ir
from shardwise.graph.ir.ops import Op, OpSignature, Role, StepIR, Weighting

__all__ = ["Op", "OpSignature", "Role", "StepIR", "Weighting", "build_ir"]
