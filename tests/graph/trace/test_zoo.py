"""Real models capture, and replay as they run eagerly."""

import functools

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from shardwise.graph import Kind, Phase, capture, provenance
from tests.graph.trace.parity import assert_replays, operators
from tests.zoo import ZOO, own_loss


@functools.cache
def captured(name):
    case = ZOO[name]()
    return case, capture(case.loss_fn, case.model, case.batch())


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_replay_equals_eager_on_new_data(name):
    case, graph = captured(name)
    assert_replays(graph, case.loss_fn, case.model, case.batch(seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_the_graph_is_pure_and_annotated(name):
    case, graph = captured(name)
    graph.graph.lint()
    nodes = list(graph.graph.nodes)
    assert nodes[: len(graph.inputs)] == [each.node for each in graph.inputs]
    modules = dict(case.model.named_modules())
    phases = []
    for node in nodes[len(graph.inputs) : -1]:
        assert node.op == "call_function"
        assert "val" in node.meta
        assert not str(node.target).partition(".")[2].partition(".")[0].endswith("_")
        assert provenance(node).module in modules
        phases.append(provenance(node).phase)
    forward = phases.count(Phase.FORWARD)
    assert phases[:forward] == [Phase.FORWARD] * forward


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_backward_nodes_point_at_their_forward_nodes(name):
    _, graph = captured(name)
    pairs = {
        "aten.convolution_backward.default": ["aten.convolution.default"],
        "aten.native_layer_norm_backward.default": ["aten.native_layer_norm.default"],
        "aten.native_batch_norm_backward.default": ["aten._native_batch_norm_legit_functional.default"],
        "aten.embedding_dense_backward.default": ["aten.embedding.default"],
        "aten.nll_loss_backward.default": ["aten.nll_loss_forward.default"],
        "aten.mm.default": ["aten.mm.default", "aten.addmm.default"],
    }
    checked = 0
    for node in list(graph.graph.nodes)[:-1]:
        found = provenance(node)
        if found.phase is Phase.BACKWARD and str(node.target) in pairs:
            assert str(found.forward.target) in pairs[str(node.target)]
            assert provenance(found.forward).phase is Phase.FORWARD
            assert provenance(found.forward).module == found.module
            checked += 1
    assert checked > 5


def test_nodes_name_their_modules():
    _, graph = captured("gpt2")
    products = [
        provenance(node).module for node in graph.graph.nodes if node.target is torch.ops.aten.addmm.default
    ]
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert products == [f"transformer.h.{block}.{layer}" for block in (0, 1) for layer in layers]


def test_hugging_face_containers_go_in_and_come_out():
    def predict(model, batch):
        return model(**batch, use_cache=True)

    case = ZOO["gpt2"]()
    graph = capture(predict, case.model, hf.BatchEncoding(case.batch()), gradients=False)
    batch = hf.BatchEncoding(case.batch(seed=1))
    ours, theirs = graph.replay(case.model, batch).result, predict(case.model, batch)
    assert_close(ours.logits, theirs.logits)
    assert_close(ours[-1].layers[1].keys, theirs[-1].layers[1].keys)


def test_tied_weights_are_one_input():
    _, graph = captured("llama")
    tied = graph.inputs_of(Kind.PARAMETER)["model.embed_tokens.weight"]
    assert tied.names == ("model.embed_tokens.weight", "lm_head.weight")
    assert "lm_head.weight" not in graph.gradients


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_model_on_meta_gives_the_same_graph(name):
    case, graph = captured(name)
    with torch.device("meta"):
        empty = type(case.model)(case.model.config)
    batch = {key: value.to("meta") for key, value in case.batch().items()}
    from_meta = capture(case.loss_fn, empty, batch)
    assert operators(from_meta) == operators(graph)
    assert_replays(from_meta, case.loss_fn, case.model, case.batch())


def test_a_huge_model_allocates_nothing():
    config = hf.LlamaConfig(
        vocab_size=2**22,
        hidden_size=2**16,
        intermediate_size=2**18,
        num_hidden_layers=1,
        num_attention_heads=512,
    )
    with torch.device("meta"):
        model, ids = hf.LlamaForCausalLM(config), torch.empty(64, 2048, dtype=torch.int64)
    graph = capture(own_loss, model, {"input_ids": ids, "labels": ids})
    assert graph.gradients["lm_head.weight"].meta["val"].nbytes == 2**40


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_evaluation_has_no_backward_dropout_or_updates(name):
    case = ZOO[name](dropout=True)
    graph = capture(case.loss_fn, case.model.eval(), case.batch(), gradients=False)
    assert not graph.gradients
    assert not graph.updates
    assert not graph.inputs_of(Kind.SEED)
    assert all(provenance(node).phase is Phase.FORWARD for node in list(graph.graph.nodes)[:-1])
    assert_close(graph.replay(case.model, case.batch()).loss, case.loss_fn(case.model, case.batch()))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_hugging_face_checkpointing_recomputes_the_same_dropout(reentrant):
    case = ZOO["gpt2"](dropout=True)
    plain = capture(case.loss_fn, case.model, case.batch()).replay(case.model, case.batch(), seed=3)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    graph = capture(case.loss_fn, case.model, case.batch())
    assert_close(dict(graph.replay(case.model, case.batch(), seed=3).gradients), dict(plain.gradients))
    again = {provenance(node).module for node in list(graph.graph.nodes)[:-1] if provenance(node).recomputed}
    assert "transformer.h.0.attn.c_attn" in again
    assert all(module.startswith("transformer.h.") for module in again - {""})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert", "vit"])
def test_one_symbolic_graph_serves_other_sizes(name):
    case = ZOO[name]()
    # 4 is also the number of heads: none of these sizes may get tied to another.
    graph = capture(case.loss_fn, case.model, case.batch(4, 4), symbolic=True)
    for size, length in [(2, 11), (5, 3)]:
        assert_replays(graph, case.loss_fn, case.model, case.batch(size, length))
    assert not graph.accepts(case.batch(1, 4))
    if name == "bert":
        assert graph.accepts(case.batch(2, 64))
        assert "shape[1] <= 64" in graph.guards.objection(case.batch(2, 65))
