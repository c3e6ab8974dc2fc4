"""The rules on whole models: every operator has one, and the usual parallelisms need no gathering."""

import copy
import functools

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from shardwise.graph import capture
from shardwise.layout import Mesh, Partial, Replicate, Shard
from shardwise.rules.decomposition import decompose
from shardwise.rules.propagation import sites
from shardwise.rules.registry import registered
from tests import zoo
from tests.rules.simulate import simulate

R = Replicate()


@functools.cache
def captured(name, dropout):
    case = zoo.ZOO[name](dropout=dropout)
    return case, capture(case.loss_fn, case.model, case.batch(5))


def run_and_compare(case, original, mesh, pins, *, batch=None, symbols=None, **options):
    """Simulates the decomposed graph, and holds it to the graph as captured."""
    batch = batch or case.batch(5)
    prepared, _ = decompose(original, **options)
    outcome = simulate(prepared, prepared.arguments(case.model, batch, seed=3), mesh, pins, symbols)
    model = copy.deepcopy(case.model)
    expected = original.replay(model, batch, seed=3)
    assert_close(outcome.loss, expected.loss)
    assert_close(outcome.gradients, {k: v for k, v in expected.gradients.items() if v is not None})
    assert_close(outcome.updates, {name: model.get_buffer(name) for name in outcome.updates})
    return prepared, outcome


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_operator_has_a_rule(name, dropout):
    _, original = captured(name, dropout)
    unruled = {
        str(site.node.target) for site in sites(original.graph) if site.node.target not in registered()
    }
    assert unruled == set()
    _, coverage = decompose(original)
    assert not coverage.replicated


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_decomposed_graph_equals_eager(name):
    case, original = captured(name, False)
    ours, theirs = copy.deepcopy(case.model), copy.deepcopy(case.model)
    replay = decompose(original, split_classes=True)[0].replay(ours, case.batch(5))
    loss = case.loss_fn(theirs, case.batch(5))
    loss.backward()
    assert_close(replay.loss, loss.detach())
    assert_close(dict(replay.gradients), {name: p.grad for name, p in theirs.named_parameters()})
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.slow
@pytest.mark.parametrize(("dropout", "ranks"), [(False, 2), (True, 4)])  # 5 rows on 4 ranks leave one empty
@pytest.mark.parametrize("name", zoo.ZOO)
def test_data_parallelism_gathers_nothing(name, dropout, ranks):
    case, original = captured(name, dropout)
    prepared, outcome = run_and_compare(case, original, Mesh.of(dp=ranks), {"batch*": (Shard(0),)})
    assert outcome.gathers == []
    assert {outcome.layouts[node] for node in prepared.gradients.values()} <= {(Partial(),), (R,)}
    # The count of targets, and batch norm's statistics.
    assert all(node.meta["val"].squeeze().ndim <= 1 for node in outcome.reductions)


def smollm():
    """Nine query heads that share three key heads, as in SmolLM2."""
    config = hf.LlamaConfig(
        vocab_size=zoo.VOCABULARY,
        hidden_size=36,
        intermediate_size=25,
        num_hidden_layers=1,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    return zoo.Case(hf.LlamaForCausalLM(config), zoo.text)


def llama_pins(head, group):
    return {
        "*q_proj*": Shard(0, block=group * head),
        "*[kv]_proj*": Shard(0, block=head),
        "*o_proj*": Shard(1, block=group * head),
        "*gate_proj*": Shard(0),
        "*up_proj*": Shard(0),
        "*down_proj*": Shard(1),
        "*embed_tokens*": Shard(0),
    }


GPT2_PINS = {
    "*c_attn.weight": Shard(1, groups=3, block=8),
    "*c_attn.bias": Shard(0, groups=3, block=8),
    "*attn.c_proj.weight": Shard(0, block=8),
    "*c_fc.weight": Shard(1),
    "*c_fc.bias": Shard(0),
    "*mlp.c_proj.weight": Shard(0),
    "*wte*": Shard(0),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "pins", "mesh"),
    [
        (zoo.gpt2, GPT2_PINS, Mesh.of(dp=1, tp=3)),  # the third rank has no head
        (lambda: zoo.gpt2(dropout=True), GPT2_PINS, Mesh.of(dp=2, tp=2)),
        (zoo.llama, llama_pins(8, 2), Mesh.of(dp=2, tp=2)),
        (smollm, llama_pins(4, 3), Mesh.of(dp=1, tp=2)),
    ],
    ids=["gpt2", "gpt2-dropout", "llama", "nine-heads"],
)
def test_tensor_parallelism_gathers_nothing(build, pins, mesh):
    case = build()
    original = capture(case.loss_fn, case.model, case.batch(5))
    pins = {"batch*": (Shard(0), R)} | {glob: (R, shard) for glob, shard in pins.items()}
    prepared, outcome = run_and_compare(case, original, mesh, pins, split_classes=True)
    assert outcome.gathers == []
    for each in prepared.inputs:
        if each.requires_grad and isinstance(shard := outcome.layouts[each.node][1], Shard):
            assert outcome.layouts[prepared.gradients[each.name]][1] == shard


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_a_symbolic_graph_serves_other_sizes_and_gains_no_guard(name):
    case = zoo.ZOO[name](dropout=name == "gpt2")
    original = capture(case.loss_fn, case.model, case.batch(3, 7), symbolic=True)
    fakes = [each.node.meta["val"] for each in original.inputs if each.kind == "batch"]
    size = fakes[0].shape[0]
    guards = list(size.node.shape_env.guards)

    batch = case.batch(4, 9)
    symbols = {
        str(symbol): length
        for fake, tensor in zip(fakes, batch.values(), strict=True)
        for symbol, length in zip(fake.shape, tensor.shape, strict=True)
    }
    pins = {"batch*": (Shard(0),)}
    _, outcome = run_and_compare(case, original, Mesh.of(dp=3), pins, batch=batch, symbols=symbols)
    # Nothing says that the padding mask has the size of the ids, so indexing it needs all of it.
    assert all(
        node.meta["val"].dtype == torch.bool and node.meta["val"].ndim == 2 for node, _ in outcome.gathers
    )
    assert size.node.shape_env.guards == guards


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cuda_capture_splits_its_fused_attention_by_batch_and_heads(dtype):
    case = zoo.llama()
    ids = case.batch()["input_ids"]
    original = capture(case.loss_fn, case.model.to(dtype), {"input_ids": ids, "labels": ids}, device="cuda")
    prepared, coverage = decompose(original)
    assert coverage.replicated == {}
    attention = [site for site in sites(prepared.graph) if "_attention" in str(site.node.target)]
    assert len(attention) == 4
    for site in attention:
        queries = {strategy.inputs[0].dim for strategy in site.strategies if strategy.split}
        assert queries == {0, 1}
