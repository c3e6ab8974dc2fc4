import pytest
import torch

from shardwise.cost.local import guessed
from shardwise.layout import Shard
from shardwise.planner.constraints import Parallelism
from shardwise.planner.workload import Workload
from tests import zoo
from tests.planner.cases import from_zoo, llama, solve

LOCAL = guessed("shm", torch.device("cpu"), 2, 2)  # where latency is all that these models take
LLAMA = (("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj"))
# The weights that split by output features, and by input features. GPT-2 stores its own transposed.
MEGATRON = {
    "llama": LLAMA,
    "gpt2": (("c_proj", "wte"), ("c_attn", "c_fc")),
    "bert": (("query", "key", "value", "intermediate.dense", "word_embeddings"), ("output.dense",)),
    "t5": ((".q", ".k", ".v", ".wi", "shared"), (".o", ".wo")),
    "vit": (("q_proj", "k_proj", "v_proj", "fc1"), ("o_proj", "fc2")),
}


def split(workload):
    return solve(workload, "2", (Parallelism.TENSOR,), cluster=LOCAL).plan


def weights(plan, *endings):
    names = tuple(f"{ending}.weight" for ending in endings)
    return {rest.compute[0] for name, rest in plan.parameters.items() if name.endswith(names)}


def first_operands(plan, *operators):
    """The dimension that is split, as in "S1"."""
    lines = (line for section, own in plan.operators.items() if "forward" in section for line in own)
    return {line.partition(": ")[2][:2] for line in lines if line.startswith(operators)}


@pytest.mark.slow
@pytest.mark.parametrize("name", MEGATRON)
def test_the_zoo_gets_megatrons_layout(name):
    plan = split(from_zoo(name))
    for dim, endings in enumerate(MEGATRON[name]):
        assert {placement.dim for placement in weights(plan, *endings)} == {dim}
    assert first_operands(plan, "_scaled_dot_product", "_safe_softmax") == {"S1"}, "by heads"
    assert first_operands(plan, "native_layer_norm", "rsqrt") == {"S1"}, "by sequence"
    if name != "vit":
        assert first_operands(plan, "nll_loss_forward") == {"S1"}, "by vocabulary"


def test_a_fused_qkv_splits_each_of_its_three_by_heads():
    assert weights(split(from_zoo("gpt2")), "c_attn") == {Shard(1, groups=3, block=8)}


def test_nine_heads_split_on_two_ranks_with_their_shared_keys():
    model = llama(layers=1, heads=9, shared_heads=3)
    plan = split(Workload.of(model, zoo.own_loss, zoo.text(4, 8), device="cpu"))
    assert weights(plan, "q_proj") == {Shard(0, block=24)}
    assert weights(plan, "k_proj", "v_proj") == {Shard(0, block=8)}
    assert weights(plan, "o_proj") == {Shard(1, block=24)}


def test_it_mixes_with_sharded_data_parallelism():
    plan = solve(from_zoo("llama"), "2x2", (Parallelism.ZERO3, Parallelism.TENSOR), cluster=LOCAL).plan
    down = plan.parameters["model.layers.0.mlp.down_proj.weight"]
    assert (down.layout, down.zero) == ((Shard(0), Shard(1)), 3)
    assert {layout[0] for layout in plan.inputs.values()} == {Shard(0)}
