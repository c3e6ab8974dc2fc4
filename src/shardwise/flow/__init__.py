"""A captured step as plain data, which the planner prices and the ranks run."""

from shardwise.flow.build import flow_of
from shardwise.flow.flow import Flow, Form, Op, Role, Weighting

__all__ = ["Flow", "Form", "Op", "Role", "Weighting", "flow_of"]
