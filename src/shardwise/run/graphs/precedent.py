"""The plan that a checkpoint hands on.

A plan depends on the batch that it was solved for. Solved again for whichever batch follows a resume, it
might round differently, draw other dropout masks, or be fit only for an epoch's short last batch.
"""

import hashlib
import itertools
import json
from dataclasses import dataclass

from shardwise.flow import Flow
from shardwise.plan import Plan, file

_GROWTH = 1.5
"""A batch so many times as large as any before it is a new setting, and not just a long one."""


@dataclass
class Precedent:
    plan: str
    """As JSON."""
    problem: str
    elements: int
    """Of the largest global batch that the plan has served."""

    @classmethod
    def of(cls, plan: Plan, problem: str, elements: int) -> "Precedent":
        return cls(json.dumps(file.to_json(plan)), problem, elements)

    def read(self) -> Plan:
        return file.from_json(json.loads(self.plan))

    def holds(self, problem: str, elements: int, budget: int) -> bool:
        if problem != self.problem or elements > _GROWTH * self.elements:
            return False
        predicted = self.read().predicted
        growth = max(elements / self.elements, 1)  # As though all memory grew with the batch.
        return predicted is not None and predicted.peak_bytes * growth <= budget


def problem_of(flow: Flow, *settings: object) -> str:
    """A digest of what a plan is for, less the batch's sizes and the machine's speed."""
    modules = [name for name, _ in itertools.groupby(op.module for op in flow.ops if not op.backward)]
    dtypes = sorted({str(spec.dtype) for op in flow.ops for spec in op.form.tensors})
    text = repr([modules, dtypes, dict(flow.parameters), sorted(flow.trainable), settings])
    return hashlib.sha256(text.encode()).hexdigest()[:32]
