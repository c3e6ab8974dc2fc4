"""Asks DTensor what it would do with a call, without a process group."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema

from shardwise._torch.operators import Operator
from shardwise._utils.tree import leaves


def has_rule(op: Operator) -> bool:
    """Whether DTensor runs `op` by a rule. A few operators have handlers that communicate instead."""
    dispatcher = DTensor._op_dispatcher
    tables = dispatcher.sharding_propagator
    ruled = (tables.op_strategy_funcs, tables.op_single_dim_strategy_funcs, tables.op_to_rules)
    return any(op in table for table in ruled) and op not in dispatcher._custom_op_handlers


def operand(shape: Sequence[int], dtype: torch.dtype, placement: Placement, ranks: int) -> object:
    """Stands for a tensor in the arguments of `propagate`."""
    strides = torch.empty(shape, device="meta").stride()
    return DTensorSpec(_mesh(ranks), (placement,), TensorMeta(torch.Size(shape), strides, dtype))


def propagate(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Placement], list[Placement]]:
    """How DTensor would place the operands before it runs `op` locally, and what it calls the results."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    schema = OpSchema(
        op,
        tuple(args),
        kwargs,
        schema_info=propagator.op_to_schema_info.get(op)
        or propagator.op_to_schema_info_for_single_dim_strategy.get(op),
    )
    sharding = propagator.propagate_op_sharding_non_cached(schema)
    wanted = sharding.redistribute_schema if sharding.needs_redistribute else schema
    assert wanted is not None
    operands = [wanted.args_schema, wanted.kwargs_schema]
    return _placements(operands), _placements(sharding.output_spec)


def _placements(value: Any) -> list[Placement]:
    return [leaf.placements[0] for leaf in leaves(value) if isinstance(leaf, DTensorSpec)]


@functools.cache
def _mesh(ranks: int) -> DeviceMesh:
    return DeviceMesh("cpu", list(range(ranks)), _init_backend=False, _rank=0)
