"""What a model's code writes on meta is repeated by the default init, or else the model is refused."""

import copy
import functools
import gc
import math
import warnings
import weakref

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import shardwise as sw
from shardwise.errors import ShardwiseWarning, UsageError
from tests import zoo
from tests.crew import on
from tests.training.test_init import assert_equal, built, first_values, on_meta, tensors

# --- Models as people write them ---


class NanoGPT(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        blocks = nn.ModuleList([nn.ModuleDict({"c_proj": nn.Linear(4, 4)}) for _ in range(depth)])
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(4, 4), "h": blocks})
        self.apply(self._init_weights)
        for name, parameter in self.named_parameters():
            if name.endswith("c_proj.weight"):
                parameter.data.div_(math.sqrt(2 * depth))

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(mean=0.0, std=0.02)


def named_apply(fn, module, name=""):
    for child_name, child in module.named_children():
        named_apply(fn=fn, module=child, name=f"{name}.{child_name}")
    fn(module=module, name=name)


def init_vit(module, name, std):
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=std)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)))
        self.start()

    @torch.no_grad()
    def start(self):
        named_apply(functools.partial(init_vit, std=0.02), self)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(copy.deepcopy(nn.Conv2d(2, 2, 1)) for _ in range(2))
        for m in self.modules():
            if isinstance(m, nn.Conv2d):
                nn.init.kaiming_normal_(m.weight, mode="fan_out")


def layer_init(layer, std=2.0):
    torch.nn.init.orthogonal_(layer.weight, std)
    return layer


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(layer_init(nn.Linear(4, 4)), nn.Tanh())


def weights_init(m):
    if m.__class__.__name__.find("Conv") != -1:
        nn.init.normal_(m.weight.data, 0.0, 0.02)


def dcgan():
    generator = nn.Sequential(nn.ConvTranspose2d(2, 2, 1))
    generator.apply(weights_init)
    return generator


class ForgetGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(2, 2)
        for names in self.rnn._all_weights:
            for name in filter(lambda n: "bias" in n, names):
                bias = getattr(self.rnn, name)
                bias.data[2:4] = 1.0


class Megatron(nn.Module):
    def __init__(self, init_method=nn.init.orthogonal_):
        super().__init__()
        self.dense = nn.Linear(4, 4)
        init_method(self.dense.weight)


class LateImport(nn.Module):
    def __init__(self):
        from torch.nn import init

        super(LateImport, self).__init__()  # noqa: UP008
        self.dense = nn.Linear(4, 4)
        init.normal_(self.dense.weight.data)


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 4))
        self.start(self.model[-1])

    def start(self, layer):
        layer.bias.data.zero_()


class Zeroed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        nn.init.zeros_(self.weight)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.gain = nn.Linear(4, 4), nn.Parameter(torch.empty(4))
        self.reset_parameters()

    def reset_parameters(self, std=1.0):
        nn.init.normal_(self.gain, std=std)


class ScaledGate(Gate):
    def __init__(self):
        super().__init__()
        self.gain.data *= 0.1


class NarrowGate(Gate):
    def __init__(self):
        super().__init__()
        self.reset_parameters(std=0.1)


class ClosedGate(Gate):
    def __init__(self):
        super().__init__()
        self.proj.bias.data.fill_(-2)
        self.reset_parameters()


class ReplacedGate(Gate):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))


class Identity(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.weight = nn.Parameter(torch.eye(4))


def assigned():
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = nn.Parameter(torch.empty(4, 4).normal_())
    return layer


def assigned_data():
    layer = nn.Linear(4, 4)
    layer.bias.data = torch.zeros(4)
    return layer


def with_prior():
    norm = nn.BatchNorm1d(4)
    norm.running_var = torch.full((4,), 2.0)
    return norm


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.ones(3, 3), freeze=False)


def tiny_bert():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    return hf.BertConfig(vocab_size=4, max_position_embeddings=4, **sizes)


class Reward(hf.BertPreTrainedModel):
    def __init__(self):
        super().__init__(tiny_bert())
        self.bert, self.score = hf.BertModel(self.config), Zeroed()
        self.post_init()


class ZeroReward(Reward):
    def __init__(self):
        super().__init__()
        self.score.weight.data.zero_()


def bert_with_new_pooler():
    model = hf.BertModel(tiny_bert())
    model.pooler.dense = Zeroed()
    return model


def bert_with_zeros():
    model = hf.BertModel(tiny_bert())
    nn.init.zeros_(model.get_input_embeddings().weight)
    return model


def lora_with_noise():
    model = with_lora(nn.Sequential(nn.Linear(4, 4)), "0")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    return model


LOSING = [
    (NanoGPT, r"transformer\.h\.0\.c_proj\.weight"),
    (ViT, r"blocks\.0\.1\.weight"),
    (ResNet, r"layers\.0\.weight"),
    (Agent, r"critic\.0\.weight"),
    (dcgan, r"0\.weight"),
    (ForgetGate, r"rnn\."),
    (Megatron, r"dense\.weight"),
    (LateImport, r"dense\.weight"),
    (lambda: Trainer().model, r"0\.bias"),
    (Zeroed, "weight"),
    (ScaledGate, "gain"),
    (NarrowGate, "gain"),
    (ClosedGate, r"proj\.bias"),
    (ReplacedGate, "gain"),
    (Identity, "weight"),
    (assigned, "weight"),
    (assigned_data, "bias"),
    (with_prior, "running_var"),
    (Table, r"table\.weight"),
    (lambda: nn.Embedding.from_pretrained(torch.ones(3, 3)), "weight"),
    (ZeroReward, r"score\.weight"),
    (bert_with_new_pooler, r"pooler\.dense\.weight"),
    (bert_with_zeros, r"embeddings\.word_embeddings\.weight"),
    (lora_with_noise, "base_model"),
]


@pytest.mark.parametrize(("build", "name"), LOSING, ids=[build.__name__ for build, _ in LOSING])
def test_a_model_that_loses_a_write_is_refused(build, name):
    model = on_meta(build)
    with pytest.raises(UsageError, match=f"written to {name}.* is lost.*init=lambda module: None"):
        first_values(model)
    actual, expected = first_values(model, init=lambda module: None), tensors(built(build))
    assert not all(torch.equal(actual[key], expected[key]) for key in expected)


@on(["threads"], [2])
def test_every_rank_refuses_and_then_takes_init(crew):
    def job(comm):
        model = on_meta(dcgan)
        with pytest.raises(UsageError, match=r"0\.weight is lost \(see \S+test_lost_writes\.py:\d+\)"):
            first_values(model)
        return first_values(model, init=weights_init)

    assert_equal(crew.run(job), tensors(built(dcgan)))


def test_the_scripts_write_after_building_is_not_dropped_in_silence():
    with torch.device("meta"):
        model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    model.decoder.norm.weight.data.zero_()
    with pytest.raises(UsageError, match=r"written to decoder\.norm\.weight is lost"):
        sw.distribute(model)


@pytest.mark.parametrize("code", ["nn.init.zeros_(model.bias)", "model.bias = nn.Parameter(model.bias * 0)"])
def test_a_write_by_code_that_is_not_read_is_counted(code):
    model = on_meta(nn.Linear, 2, 2)
    exec(code)
    with pytest.raises(UsageError, match="bias is lost:"):
        first_values(model)


def test_reading_the_script_keeps_none_of_its_variables_alive():
    def script():
        state = torch.ones(1)
        alive = weakref.ref(state)
        first_values(on_meta(nn.Linear, 2, 2))
        del state
        gc.collect()
        return alive()

    assert script() is None


def test_a_constructor_without_source_is_judged_by_its_names():
    code = "def __init__(self):\n nn.Linear.__init__(self, 2, 2)\n "

    def model(last_line):
        exec(code + last_line, names := dict(globals()))
        return on_meta(type("Typed", (nn.Linear,), {"__init__": names["__init__"]}))

    assert_equal([first_values(model("pass"))], tensors(built(lambda: nn.Linear(2, 2))))
    with pytest.raises(UsageError, match="is lost"):
        first_values(model("layer_init(self)"))


# --- Models that lose nothing ---


class Resetting(Zeroed):
    def reset_parameters(self):
        nn.init.zeros_(self.weight), nn.init.zeros_(self.bias)


class Assigning(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        self.reset_parameters()

    def reset_parameters(self):
        self[0].weight = nn.Parameter(torch.zeros(4, 4))


def tied_to_a_copy():
    model = nn.Sequential(copy.deepcopy(nn.Embedding(4, 4)), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def stock():
    return nn.Sequential(
        *(nn.Embedding(4, 4, padding_idx=0), nn.EmbeddingBag(4, 4), nn.Linear(4, 4), nn.Bilinear(2, 2, 2)),
        *(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.RMSNorm(2), nn.PReLU()),
        *(nn.LSTM(2, 3, proj_size=2), nn.GRUCell(2, 2), nn.MultiheadAttention(4, 2, add_bias_kv=True)),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2),
        nn.Transformer(4, 2, 1, 1, 4, batch_first=True),
    )


def with_lora(model, target):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[target]))


class Composed(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.bias, layers = True, []
        for _ in range(2):
            layers += [nn.Linear(width, width), nn.ReLU()]
        self.layers, self.embedding = nn.Sequential(*layers), nn.Embedding(4, 4)
        self.layers[0].weight.requires_grad_(False)
        positions = torch.zeros(4, 4, device="cpu")
        positions[:, ::2] = 1
        self.register_buffer("bias_table", positions.tril_())

    def init_weights(self):
        """Nothing calls it."""
        nn.init.zeros_(self.embedding.weight)


class Norm(nn.Module):
    def __init__(self, scale=0.5):
        super().__init__()
        self.scale, self.weight, self.bias = scale, nn.Parameter(torch.ones(4)), nn.Parameter(torch.empty(4))
        nn.init.constant_(self.bias, scale)

    def reset_parameters(self):
        nn.init.ones_(self.weight)
        nn.init.constant_(self.bias, self.scale)


class ResetByParent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Identity()
        self.reset_parameters()

    def reset_parameters(self):
        for parameter in self.parameters():
            parameter.data.fill_(3)


class SharedHelper(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Embedding(4, 4))
        self.init_weights()

    def init_weights(self):
        self.apply(lambda m: type(m) is nn.Linear and nn.init.trunc_normal_(m.weight))

    def reset_parameters(self):
        self.init_weights()


@pytest.mark.parametrize("build", [Composed, Gate, Norm, Resetting, ResetByParent, Assigning, SharedHelper])
def test_a_model_that_the_default_init_repeats_starts_as_in_one_process(build):
    assert_equal([first_values(on_meta(build))], tensors(built(build)))


def test_what_the_script_writes_to_other_models_is_not_held_against_it():
    teacher = dcgan()
    with torch.device("meta"):
        model = nn.Sequential(nn.ConvTranspose2d(2, 2, 1))
    teacher.apply(weights_init)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32)
    groups = list(model[0].parameters())
    groups += [p for p in model.parameters() if p.dim() > 4]
    assert_equal([first_values(model)], tensors(built(lambda: nn.Sequential(nn.ConvTranspose2d(2, 2, 1)))))
    model[0].weight.data.zero_()


UNHARMED = {
    "stock": stock,
    "cast and frozen": lambda: stock().bfloat16().requires_grad_(False),
    "copied and frozen": lambda: copy.deepcopy(stock()).requires_grad_(False),
    "tied to a copy": tied_to_a_copy,
    "overwritten by post_init": Reward,
    "a table on the CPU": lambda: stock().append(
        nn.Embedding.from_pretrained(torch.ones(2, 2, device="cpu"))
    ),
    "LoRA": lambda: with_lora(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), "1"),
    "Hugging Face": lambda: nn.Sequential(with_lora(zoo.llama().model, "q_proj"), nn.Linear(4, 4)),
}


@pytest.mark.parametrize("build", UNHARMED.values(), ids=UNHARMED)
def test_a_model_that_loses_nothing_is_accepted(build):
    model = on_meta(build)
    with warnings.catch_warnings(action="error", category=ShardwiseWarning):
        first_values(model)
