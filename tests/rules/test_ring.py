"""Ring attention's kernels on ranks that are threads, against the operator on whole tensors."""

import math

import pytest
import torch

import shardwise as sw
from shardwise._torch.tracing import Intercepting
from shardwise.layout import Mesh
from shardwise.layout.local import assemble, take
from shardwise.rules.call import Call
from shardwise.rules.local import local_call, tensors_in
from shardwise.rules.registry import rule_for
from shardwise.rules.strategy import exchanging, layouts
from shardwise.validate.samples import NEEDS_GPU, cpu_attention_kernels

aten = torch.ops.aten
CPU = aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def assert_ring_agrees(ranks, op, *args, compared=3, **kwargs):
    """Returns the operator's own output."""
    expected = op(*args, **kwargs)
    rule, mesh = rule_for(Call.of(op, args, kwargs, expected)), Mesh.of(cp=ranks)
    axes, operands = exchanging(rule), tensors_in([args, kwargs])
    inputs, outputs = layouts(axes)

    def script(comm):
        pieces = (take(each, layout, mesh, comm.rank) for each, layout in zip(operands, inputs, strict=True))
        return tensors_in(local_call(rule, axes, mesh, comm.rank, [comm])(*pieces))

    results = zip(*sw.spawn(script, ranks, "threads", timeout=60), strict=True)
    for pieces, layout, whole in list(zip(results, outputs, tensors_in(expected), strict=True))[:compared]:
        torch.testing.assert_close(assemble(pieces, layout, mesh), whole, rtol=1e-4, atol=1e-5)
    return expected


def masked(fill):
    """A window, and padding that leaves some queries no key at all."""

    def mask(length):
        distance = torch.arange(length)[:, None] - torch.arange(length)
        seen = (
            (distance >= 0) & (distance < 3) & (torch.arange(length) >= torch.tensor([0, 2]).view(2, 1, 1, 1))
        )
        return torch.zeros(seen.shape).masked_fill(~seen, fill)

    return mask


@pytest.mark.parametrize(("ranks", "length"), [(2, 8), (3, 7), (4, 5), (4, 2)])
@pytest.mark.parametrize(
    ("is_causal", "mask"),
    [
        (True, None),
        (False, None),
        (False, masked(-math.inf)),
        (False, masked(torch.finfo(torch.float32).min)),
        (True, lambda length: torch.randn(2, 1, 1, length)),
    ],
)
def test_any_mask_and_length_with_grouped_queries(ranks, length, is_causal, mask):
    torch.manual_seed(0)
    query, grad, key, value = (torch.randn(2, heads, length, 8) for heads in (4, 4, 2, 2))
    options = {"attn_mask": mask and mask(length)}
    out, logsumexp = assert_ring_agrees(ranks, CPU, query, key, value, 0.0, is_causal, **options)
    assert_ring_agrees(
        ranks, CPU_BACKWARD, grad, query, key, value, out, logsumexp, 0.0, is_causal, **options
    )


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_cudas_operators_with_stand_ins_for_their_kernels(kind):
    torch.manual_seed(0)
    query, grad, key, value = torch.randn(4, 2, 2, 32, 8)
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_{kind}_attention{each}").default for each in ("", "_backward")
    )
    with cpu_attention_kernels(NEEDS_GPU):
        before = () if kind == "flash" else (None, True)
        out, logsumexp, *others = assert_ring_agrees(
            3, forward, query, key, value, *before, 0.0, True, compared=2
        )
        if kind == "flash":
            rest = out, logsumexp, *others[:4], 0.0, True, *others[4:6]
        elif kind == "efficient":
            rest = None, out, logsumexp, *others, 0.0, [True, True, True, False], True
        else:
            rest = out, logsumexp, *others[4:6], None, *others[:4], 0.0, True
        assert_ring_agrees(3, backward, grad, query, key, value, *rest)


def test_a_causal_ring_gives_each_rank_the_same_work():
    def script(comm):
        whole = [torch.randn(1, 1, 64, 8)] * 3
        rule, mesh = rule_for(Call.of(CPU, [*whole, 0.0, True], {}, CPU(*whole, 0.0, True))), Mesh.of(cp=4)
        scores = []

        def count(op, args, kwargs):
            if op is CPU:
                scores.append(args[0].shape[2] * args[1].shape[2] / (2 if args[4:5] == (True,) else 1))
            return op(*args, **kwargs)

        with Intercepting(count):
            local_call(rule, exchanging(rule), mesh, comm.rank, [comm])(*(each[:, :, :16] for each in whole))
        return sum(scores)

    assert sw.spawn(script, 4, "threads", timeout=60) == [64 * 64 / 2 / 4] * 4
