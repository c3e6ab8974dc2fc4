"""Models built on meta, or loaded from safetensors. The oracle is the model that one process builds."""

import json
import math
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import shardwise as sw
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError
from tests import zoo
from tests.crew import on
from tests.training.parity import STRATEGIES, adamw, whole

SEED = 7


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.empty(()))
        self.gains = nn.Parameter(torch.empty(2))
        self.register_buffer("mask", torch.empty(5, 5, dtype=torch.bool), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.temperature.data.uniform_(1, 2)
        self.gains.data = torch.rand(2)
        self.mask = torch.ones(5, 5, dtype=torch.bool).tril()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8, padding_idx=3)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.recurrent = nn.LSTM(8, 8, batch_first=True)
        self.norm = nn.BatchNorm1d(8).eval()
        self.scale = Scale()
        self.head = nn.Linear(8, 11)
        self.head.weight = self.embedding.weight
        self.register_buffer("offsets", torch.arange(5, device="cpu"), persistent=False)

    def forward(self, ids):
        x = self.embedding((ids + self.offsets) % 11)
        x = self.recurrent(self.attention(x, x, x, attn_mask=~self.scale.mask)[0])[0]
        return self.head(self.norm(x.flatten(0, 1))) * self.scale.gains.sum() / self.scale.temperature


def habits(module):
    """What initialisations do."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.5, a=-0.5, b=0.5)
        module.bias = nn.Parameter(torch.randn(module.out_features))
    if isinstance(module, nn.LSTM):
        for gate in module.weight_hh_l0.data.chunk(4):
            nn.init.orthogonal_(gate)
        module.bias_ih_l0.data[8:16] = 1
        nn.init.eye_(module.weight_ih_l0)
    if isinstance(module, Net):
        for name, parameter in module.named_parameters():
            if name.endswith("proj.weight"):
                parameter.data /= math.sqrt(parameter.std().item())
        module.norm.running_mean.copy_(module.embedding.weight.data.t()[:, 1])
        module.offsets.add_(1)


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def built(build=Net, init=None):
    torch.manual_seed(SEED)
    return build().apply(init or (lambda module: None))


def tensors(model):
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: whole(tensor) for name, tensor in named}


def first_values(model, strategy="zero3", **options):
    with sw.distribute(model, strategy=strategy, **{"seed": SEED} | options):
        return tensors(model)


def assert_equal(results, expected):
    for actual in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def save(model, path, without=()):
    state = model.state_dict()
    save_file({key: value.clone() for key, value in state.items() if key not in without}, path)
    return path


def loss_fn(model, ids):
    return model(ids).square().mean()


def train(model, strategy=None, late=False, **options):
    optimizer = None if late else adamw(model.parameters())
    run = strategy and sw.distribute(model, optimizer, strategy, **options)
    optimizer = optimizer or adamw(model.parameters())
    first, ids = tensors(model), torch.arange(30).view(6, 5)
    for _ in range(2):
        if run:
            run.backward(loss_fn, ids.chunk(run.world_size)[run.rank])
        else:
            loss_fn(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    last = tensors(model)
    if run:
        run.close()
    return first, last


def assert_trains_alike(results, model):
    first, last = train(model)
    assert_equal([each for each, _ in results], first)
    assert_equal([each for _, each in results], results[0][1])
    torch.testing.assert_close(results[0][1], last, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@on(["gloo", "shm"], [3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_on_meta_trains_as_if_one_process_had_built_it(crew, strategy):
    def job(comm):
        torch.manual_seed(comm.rank)
        before = torch.get_rng_state()
        trace = train(on_meta(Net), strategy, late=strategy == "zero2", init=habits, seed=SEED + comm.rank)
        assert torch.equal(torch.get_rng_state(), before)
        return trace

    assert_trains_alike(crew.run(job), built(init=habits))


@on(["threads"], [1, 4])
@pytest.mark.parametrize("strategy", ["zero3", "dp=*,fsdp=1", "auto"])
@pytest.mark.parametrize("init", [None, habits])
def test_first_values_depend_on_nothing_but_the_seed(crew, strategy, init):
    assert_equal(
        crew.run(lambda comm: first_values(on_meta(Net), strategy, init=init)), tensors(built(init=init))
    )


def test_the_seed_follows_from_the_generator():
    def draw(seed):
        torch.manual_seed(seed)
        return first_values(on_meta(nn.Linear, 3, 3), seed=None)["weight"]

    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))


def test_two_like_models_start_differently():
    twins = [on_meta(nn.Linear, 3, 3) for _ in range(2)]
    assert not torch.equal(*(first_values(twin, seed=None)["weight"] for twin in twins))


def test_two_like_models_drop_out_differently():
    def mask(model):
        with sw.distribute(model) as run:
            return run.predict(lambda model, batch: model(batch), torch.ones(1, 3)) == 0

    twins = [nn.Sequential(nn.Linear(3, 64), nn.Dropout()) for _ in range(2)]
    assert not torch.equal(*map(mask, twins))


@on(["threads"], [2])
def test_what_is_built_already_keeps_the_first_ranks_values(crew):
    def job(comm):
        torch.manual_seed(comm.rank)
        layer = nn.TransformerEncoderLayer(8, 2, 16)
        layer.self_attn.out_proj = on_meta(nn.Linear, 8, 8)
        return first_values(layer)

    torch.manual_seed(0)
    expected = tensors(nn.TransformerEncoderLayer(8, 2, 16))
    expected["self_attn.out_proj.weight"] = built(lambda: nn.Linear(8, 8)).weight.data
    assert_equal(crew.run(job), expected)


def test_a_parameter_keeps_its_identity_hooks_and_freezing():
    model, seen = on_meta(lambda: nn.Linear(3, 2, dtype=torch.bfloat16)), []
    weight = model.weight
    weight.register_hook(seen.append)
    with sw.distribute(model, precision="bf16", init=lambda module: module.bias.requires_grad_(False)) as run:
        run.backward(loss_fn, torch.ones(1, 3))
    assert model.weight is weight
    assert (weight.dtype, len(seen), model.bias.requires_grad) == (torch.float32, 1, False)


@pytest.mark.parametrize("case", [zoo.gpt2, zoo.llama, zoo.bert, zoo.t5, zoo.resnet])
def test_hugging_face_models_initialise_in_their_own_way(case):
    plain = case().model
    expected, actual = tensors(plain), first_values(on_meta(type(plain), plain.config))
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if name in dict(plain.named_buffers()) or values.min() == values.max():
            assert torch.equal(actual[name], values), name
        else:  # Five standard errors of the ratio of two samples' deviations.
            assert abs(math.log(actual[name].std() / values.std())) < 5 / math.sqrt(values.numel()), name
            assert torch.equal(actual[name] == 0, values == 0), name


def with_extra(kind, tensor):
    model = nn.Sequential(nn.Linear(3, 3), nn.Module())
    if kind == "buffer":
        model[1].register_buffer("extra", tensor(), persistent=False)
    else:
        model[1].extra = nn.Parameter(tensor()) if kind == "parameter" else [tensor()]
    return model


def on_extra(deed):
    return lambda module: hasattr(module, "extra") and deed(module)


def ones():
    return torch.ones(3, 3)


@on(["threads"], [2])
@pytest.mark.parametrize(
    ("kind", "tensor", "init", "message"),
    [
        ("parameter", ones, None, r"all of 1\.extra.*init="),
        ("parameter", ones, on_extra(lambda m: m.extra[1:].zero_()), r"all of 1\.extra"),
        ("parameter", ones, on_extra(lambda m: m.extra.mul_(2)), r"all of 1\.extra"),
        ("buffer", ones, on_extra(lambda m: setattr(m, "extra", m.extra + 1)), r"all of 1\.extra"),
        ("buffer", lambda: ones().bool(), on_extra(lambda m: m.extra.tril_()), r"all of 1\.extra"),
        ("attribute", ones, None, r"No values reach 1\.extra.*register_buffer"),
        ("parameter", ones, on_extra(lambda m: m.weight), r"Initialising 1 \(Module\).*'weight'"),
        ("parameter", ones, on_extra(lambda m: setattr(m, "extra", None)), r"removed or reshaped 1\.extra"),
        ("parameter", ones, on_extra(lambda m: setattr(m, "new", nn.Parameter(ones()))), r"added 1\.new"),
        ("parameter", ones, "xavier", "init must be a function"),
    ],
)
def test_what_gets_no_values_is_named(crew, kind, tensor, init, message):
    def job(comm):
        model = on_meta(with_extra, kind, tensor)
        before = [*model.parameters(), *model.buffers()]
        with pytest.raises(UsageError, match=message):
            sw.distribute(model, init=init)
        for old, new in zip(before, [*model.parameters(), *model.buffers()], strict=True):
            assert new is old
            assert new.is_meta

    crew.run(job)


def test_optimizer_state_on_meta_is_refused():
    model = on_meta(nn.Linear, 2, 2)
    with pytest.raises(UsageError, match="Build the optimizer after"):
        sw.distribute(model, torch.optim.Adagrad(model.parameters()))


@pytest.mark.slow
@on(["gloo", "shm"], [3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_loaded_weights_train_as_in_one_process(crew, strategy, tmp_path):
    path = save(built(), tmp_path / "net.safetensors", without=["embedding.weight"])
    for build in (Net, lambda: on_meta(Net)):
        assert_trains_alike(crew.run(lambda _, build=build: train(build(), strategy, weights=path)), built())


@on(["threads"], [1, 4])
@pytest.mark.parametrize("strategy", ["zero3", "auto"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_take_the_models_type(crew, strategy, dtype, tmp_path):
    saved = built().to(dtype)
    save(saved, tmp_path / "any.safetensors")
    assert_equal(
        crew.run(lambda _: first_values(on_meta(Net), strategy, weights=tmp_path)), tensors(saved.float())
    )


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=12, **sizes)
    return zoo.Case(hf.MixtralForCausalLM(config), zoo.text)


@pytest.mark.slow
@on(["threads"], [3])
@pytest.mark.parametrize("case", [zoo.gpt2, zoo.llama, zoo.bert, zoo.t5, zoo.vit, mixtral])
def test_what_save_pretrained_or_export_wrote_is_loaded(crew, case, tmp_path):
    plain = case().model
    plain.save_pretrained(tmp_path / "parts", max_shard_size=2000)
    models = [[on_meta(type(plain), plain.config) for _ in range(2)] for _ in range(crew.size)]

    def job(comm):
        first, second = models[comm.rank]
        with sw.distribute(first, weights=tmp_path / "parts") as run:
            run.export(tmp_path / "export")
        return first_values(second, weights=str(tmp_path / "export"))

    with warnings.catch_warnings(action="error", category=ShardwiseWarning):
        assert_equal(crew.run(job), tensors(plain))


def test_base_models_and_old_names_load_as_from_pretrained_does(tmp_path):
    plain = zoo.bert().model
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    old = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma"): v.clone() for key, v in plain.state_dict().items()
    }
    save_file(old, tmp_path / "old.safetensors")
    with pytest.warns(ShardwiseWarning, match="which the model does not use"):
        base = first_values(
            on_meta(hf.BertModel, plain.config, plain.bert.pooler is not None), weights=tmp_path
        )
    assert_equal([base], tensors(plain.bert))

    plain = zoo.gpt2().model
    plain.transformer.save_pretrained(tmp_path / "base")
    assert_equal(
        [first_values(on_meta(type(plain), plain.config), weights=tmp_path / "base")], tensors(plain)
    )


def test_weights_that_differ_in_one_row_are_not_tied(tmp_path):
    model = nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 64, bias=False))
    model[1].weight.data.copy_(model[0].weight)[-1] += 1
    path = save(model, tmp_path / "model.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(CheckpointError, match=r"different values for 0\.weight and 1\.weight"):
        sw.distribute(model, weights=path)


def test_init_gives_only_what_the_files_lack(tmp_path):
    def init(module):
        habits(module)
        if isinstance(module, Net):
            module.head.bias.copy_(module.embedding.weight[:, 0])

    expected, path = tensors(built()), save(built(), tmp_path / "net.safetensors", without=["head.bias"])
    expected |= {"head.bias": expected["embedding.weight"][:, 0], "offsets": expected["offsets"] + 1}
    assert_equal([first_values(on_meta(Net), weights=path, init=init, seed=0)], expected)


def test_lora_starts_as_the_model_that_it_wraps(tmp_path):
    case = zoo.llama()
    case.model.save_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(on_meta(type(case.model), case.model.config), config)
    with pytest.raises(CheckpointError, match=r"lacks \S+lora_A.*pass init="):
        sw.distribute(model, weights=tmp_path)
    with sw.distribute(model, weights=tmp_path, init=lambda module: None):
        assert torch.equal(model(**case.batch()).logits, case.model(**case.batch()).logits)
        assert all(p.all() for name, p in model.named_parameters() if "lora_A" in name)


def edit(changes):
    return lambda path: save_file(load_file(path) | changes, path)


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def index(places):
    def write(path):
        path.rename(path.with_name("part.safetensors"))
        path.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    return write


def pickled(path):
    torch.save(load_file(path), path.with_name("pytorch_model.bin"))
    path.unlink()


@on(["threads"], [2])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda path: save(Net(), path, ["head.bias", "norm.running_var"]),
            "lacks head.bias, norm.running_var",
        ),
        (lambda path: save(nn.Linear(2, 2), path), "It has bias, weight, which the model lacks"),
        (edit({"head.bias": torch.ones(12)}), r"head.bias is float32\[12\] in .* float32\[11\] in the model"),
        (edit({"head.bias": torch.ones(11, dtype=torch.int8)}), "not quantised"),
        (edit({"head.weight": torch.ones(11, 8)}), "different values for embedding.weight and head.weight"),
        (rewrite(lambda data: data[:-1]), "is truncated: it has"),
        (rewrite(lambda data: data[:40]), "end within the header"),
        (rewrite(lambda data: b""), "is not a safetensors file"),
        (rewrite(lambda data: data.replace(b'"shape":[11]', b'"shape":[-1]')), "is malformed"),
        (rewrite(lambda data: data.replace(b'"shape":[11]', b'"shape":[12]')), "cannot be its own"),
        (rewrite(lambda data: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: torch.save({}, path), "is a pickle"),
        (pickled, r"pytorch_model\.bin is a pickle"),
        (lambda path: path.unlink(), "holds no safetensors"),
        (lambda path: (path.unlink(), path.parent.rmdir()), "There is no"),
        (index({"head.bias": "x" * 100_000}), r"There is no .{,1010}, which"),
        (index({"head.bias": "../part.safetensors"}), "outside its folder"),
        (index({"head.bias": "other.safetensors"}), r"There is no \S+other.safetensors, which"),
        (index({"tail.bias": "part.safetensors"}), "lacks tail.bias, against what its index says"),
        (index(["part.safetensors"]), "is not an index"),
    ],
)
def test_bad_files_are_every_ranks_error_and_change_nothing(crew, damage, message, tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        path = save(built(), tmp_path / str(rank) / "model.safetensors")
    damage(path)

    def job(comm):
        model = Net()
        before = tensors(model)
        with pytest.raises(CheckpointError, match=f"{message}.*Seen by rank 1"):
            sw.distribute(model, weights=tmp_path / str(comm.rank))
        assert_equal([tensors(model)], before)

    crew.run(job)


@on(["threads"], [2])
def test_ranks_must_agree_on_the_files_and_on_what_is_built(crew, tmp_path):
    def job(comm):
        torch.manual_seed(comm.rank)
        with pytest.raises(UsageError, match="differ in their first values"):
            sw.distribute(Net(), weights=save(Net(), tmp_path / f"{comm.rank}.safetensors"))
        with pytest.raises(UsageError, match=r"differ in parameter weight.*on meta"):
            sw.distribute(nn.Linear(2, 2, device="meta" if comm.rank else "cpu"))

    crew.run(job)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_draws_and_loads_on_the_device(tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(11, 8, padding_idx=3), nn.Linear(8, 8), nn.BatchNorm1d(5))

    def job(comm):
        model, before = on_meta(build), torch.cuda.get_rng_state()
        results = [first_values(model), first_values(on_meta(build), weights=tmp_path, seed=0)]
        assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
        assert torch.equal(torch.cuda.get_rng_state(), before)
        return results

    with torch.device("cuda"):
        plain = built(build)
    save(plain, tmp_path / "model.safetensors")
    assert_equal(sw.spawn(job, 1, "nccl")[0], tensors(plain))
