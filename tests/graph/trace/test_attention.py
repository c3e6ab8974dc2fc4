"""A graph for a GPU holds fused attention, wherever it was captured."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.graph import Kind, capture
from tests.graph.trace.parity import assert_replays, mlp, operators, rows, square
from tests.zoo import ZOO

LENGTH = 23
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, torch itself chooses")


def attention(graph):
    return sorted({op.split(".")[1] for op in operators(graph) if "scaled_dot_product" in op})


def fused(kind):
    return [f"_scaled_dot_product_{kind}_attention", f"_scaled_dot_product_{kind}_attention_backward"]


def products(graph):
    """The shapes of the results of batched matrix products."""
    nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)
    return [tuple(node.meta["val"].shape[1:]) for node in nodes]


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_masked_models_use_efficient_attention(name):
    case = ZOO[name]()
    graph = capture(case.loss_fn, case.model, case.batch(2, LENGTH), device="cuda")
    assert attention(graph) == fused("efficient")
    assert (LENGTH, LENGTH) not in products(graph)


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_half_precision_decoder_uses_flash_and_holds_no_square_tensor(symbolic):
    case = ZOO["llama"]()
    batch = case.batch(2, LENGTH)
    del batch["attention_mask"]
    graph = capture(
        case.loss_fn, case.model.bfloat16(), batch | {"use_cache": True}, device="cuda", symbolic=symbolic
    )
    assert attention(graph) == fused("flash")
    length = str(graph.inputs_of(Kind.BATCH)["batch['input_ids']"].node.meta["val"].shape[1])
    for node in graph.graph.nodes:
        assert [str(size) for size in getattr(node.meta.get("val"), "shape", ())].count(length) < 2
    with pytest.raises(UsageError, match="only for planning"):
        graph.replay(case.model, batch | {"use_cache": True})


@without_gpu
def test_attention_is_fused_inside_torchs_own_layers_and_in_recomputation():
    def loss_fn(model, x):
        return checkpoint(model, x.to("cuda"), use_reentrant=False).sum() + torch.ones((), device="cuda")

    layer = nn.TransformerEncoderLayer(12, 2, 8, dropout=0.0).half()
    graph = capture(loss_fn, layer, torch.empty(LENGTH, 2, 12).half(), device="cuda")
    assert attention(graph) == fused("flash")
    assert not products(graph)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ZOO)
def test_replay_on_a_gpu(name):
    case = ZOO[name]()
    model, batch = case.model.cuda(), {key: value.cuda() for key, value in case.batch(2, LENGTH).items()}
    with torch.backends.cudnn.flags(enabled=False):
        assert_replays(capture(case.loss_fn, model, batch), case.loss_fn, model, batch)


def test_attention_dropout_says_that_it_needs_the_matrices():
    case = ZOO["llama"](dropout=True)
    with pytest.warns(ShardwiseWarning, match="whole matrices"):
        graph = capture(case.loss_fn, case.model, case.batch(2, LENGTH), device="cuda")
    assert not attention(graph)
    assert operators(graph).count("shardwise.dropout_mask.default") == 2


def test_the_cpu_keeps_its_own_operator_afterwards():
    def loss_fn(model, x):
        q = model(x)[None, None]
        return scaled_dot_product_attention(q, q, q).sum()

    model = mlp()
    capture(square, model, rows(), device="cuda")
    graph = capture(loss_fn, model, rows())
    assert attention(graph)[0] == "_scaled_dot_product_flash_attention_for_cpu"
    assert_replays(graph, loss_fn, model, rows())
