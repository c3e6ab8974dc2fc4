"""Plan files. docs/planner.md describes the format."""

import dataclasses
import json
import os
from typing import Any

from shardwise._files import unique_keys, write_whole
from shardwise._text import NotText, TooLarge, read_text
from shardwise.errors import PlanError
from shardwise.layout import Layout
from shardwise.plan.plan import Plan, Rest
from shardwise.plan.reading import FORMAT_VERSION, from_json

__all__ = ["from_json", "load", "save", "to_json"]

_LARGEST = 64 << 20


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    write_whole(_text(to_json(plan)), path)


def load(path: str | os.PathLike[str]) -> Plan:
    if not isinstance(path, str | os.PathLike):
        raise PlanError(f"Plan.load takes the path of a plan file, not a {type(path).__name__}.")
    try:
        return from_json(_parsed(path))
    except PlanError as error:
        raise PlanError(f"Plan file {os.fspath(path)}: {error}") from None


def to_json(plan: Plan) -> dict[str, Any]:
    # Repeated layers run the same operators in the same way.
    sequences = {lines: at for at, lines in enumerate(dict.fromkeys(plan.operators.values()))}
    predicted, solver = plan.predicted, plan.solver
    return {
        "format_version": FORMAT_VERSION,
        "mesh": dict(zip(plan.mesh.names, plan.mesh.shape, strict=True)),
        "axes": list(plan.mesh.names),  # their order again, for tools that sort an object's keys
        "shards": {
            "parameters": plan.shards_parameters,
            "gradients": plan.shards_gradients,
            "optimizer": plan.shards_optimizer,
        },
        "predicted": predicted and dataclasses.asdict(predicted),
        "solver": solver and dataclasses.asdict(solver) | {"scope": solver.scope.value},
        "micro_batches": plan.micro_batches,
        "recompute": list(plan.recompute),
        "cuts": list(plan.cuts),
        "schedule": plan.schedule,
        "cluster": None if plan.cluster is None else dict(plan.cluster),
        "inputs": {name: _placements(layout) for name, layout in plan.inputs.items()},
        "parameters": {name: _rest(rest) for name, rest in plan.parameters.items()},
        "operators": {section: sequences[lines] for section, lines in plan.operators.items()},
        "sequences": list(map(list, sequences)),
    }


def _rest(rest: Rest) -> dict[str, Any]:
    return {
        "layout": _placements(rest.layout),
        "shape": list(rest.shape),
        "compute": _placements(rest.compute),
        "summed": list(rest.summed),
        "sharded": list(rest.sharded),
        "zero": rest.zero,
        "holders": list(rest.holders),
    }


def _placements(layout: Layout) -> list[str]:
    return list(map(str, layout))


def _text(table: dict[str, Any]) -> str:
    """A line for each parameter and for each operator, so that two plans can be compared by `diff`."""

    def written(value: Any, depth: int, indent: str = "\n") -> str:
        if not (depth and value and isinstance(value, dict | list)):
            return json.dumps(value, allow_nan=False)
        inner = indent + " "
        if isinstance(value, list):
            return f"[{','.join(inner + written(each, depth - 1, inner) for each in value)}{indent}]"
        lines = (
            f"{inner}{json.dumps(key)}: {written(each, depth - 1 + (key == 'sequences'), inner)}"
            for key, each in value.items()
        )
        return f"{{{','.join(lines)}{indent}}}"

    return written(table, 2) + "\n"


def _parsed(path: str | os.PathLike[str]) -> Any:
    try:
        if (text := read_text(os.path.expanduser(path), _LARGEST)).strip():
            return json.loads(text, object_pairs_hook=unique_keys)
        problem = "empty"
    except OSError as error:
        raise PlanError(f"{error.strerror}.") from None
    except NotText as cause:
        raise PlanError(f"It is {cause}. Save it as UTF-8.") from None
    except TooLarge as cause:
        problem = str(cause)
    except RecursionError:
        problem = "nested too deeply"
    except ValueError as error:
        problem = f"not valid JSON ({error})"
    raise PlanError(f"It is {problem}. Write a plan with `shardwise plan --json`.")
