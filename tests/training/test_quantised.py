"""LoRA on frozen quantised weights gives one plain process's result, and is saved and exported."""

import contextlib
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate

import shardwise as sw
from shardwise._torch.quantised import plain_tensors
from tests.checkpoint.legs import assert_same, on_threads
from tests.checkpoint.test_export import command
from tests.crew import on
from tests.global_batch.test_blocks import logged, ways_of
from tests.training.models import LLAMA, texts
from tests.training.parity import STRATEGIES, Plain, adamw, distance, whole

with pytest.MonkeyPatch.context() as patch:  # On some CPUs its import would ask the Hub for a kernel.
    patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    bnb = pytest.importorskip("bitsandbytes")
ao, peft = pytest.importorskip("torchao.quantization"), pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

slow, full = pytest.mark.slow, pytest.mark.full


def four_bit(kind, *, double=False, dtype=torch.float32):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=dtype,
    )


def torchao_nf4():
    from torchao.prototype._nf4tensor_api import NF4WeightOnlyConfig

    return transformers.TorchAoConfig(NF4WeightOnlyConfig())


KINDS = {
    "nf4": lambda: four_bit("nf4"),
    "nf4 double": lambda: four_bit("nf4", double=True),
    "nf4 bf16": lambda: four_bit("nf4", double=True, dtype=torch.bfloat16),
    "fp4": lambda: four_bit("fp4"),
    "fp4 double": lambda: four_bit("fp4", double=True),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao int8": lambda: transformers.TorchAoConfig(ao.Int8WeightOnlyConfig(set_inductor_config=False)),
    "torchao int4": lambda: transformers.TorchAoConfig(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "torchao nf4": torchao_nf4,
    "none": lambda: None,
}
SAMPLES = texts(15)
BATCH = default_collate(SAMPLES[:5])
_seeding = threading.Lock()  # Threads share one generator.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """NF4 in torchao takes no smaller matrices. bitsandbytes converts the biases in place."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=53, attention_bias=True, **sizes)
    )
    nn.init.normal_(model.model.layers[0].self_attn.v_proj.bias, std=0.1)
    model.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def pretrained(base, kind, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=KINDS[kind](), device_map="cpu", **options
    )


def qlora(base, kind, prepare=None, bias="none", dora=False, **options):
    """`prepare` is whether the gradient checkpointing of `prepare_model_for_kbit_training` is reentrant."""
    model = pretrained(base, kind, **options)
    if prepare is not None:
        model = peft.prepare_model_for_kbit_training(
            model, activation_checkpointing_kwargs={"use_reentrant": prepare}
        )
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], bias=bias)
    config.task_type, config.use_dora = "CAUSAL_LM", dora
    model = peft.get_peft_model(model, config).train()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.arange(parameter.numel()).view(parameter.shape).sin() / 16
    return model


def trained(model, strategy=None, steps=range(3), *, plain_loop=False, load=None, then=None, **options):
    """On batches of 5 rows, which neither 2 nor 3 ranks share evenly. With no strategy, it is the oracle."""
    optimizer, losses = adamw(model.parameters()), []
    with contextlib.ExitStack() as stack:
        run = Plain(model, options.get("precision"))
        if strategy:
            run = stack.enter_context(sw.distribute(model, optimizer, strategy, timeout=60, **options))
        if load:
            run.load(load)
        for batch in (default_collate(SAMPLES[5 * step : 5 * step + 5]) for step in steps):
            batch = run.split(batch) if strategy else batch
            if plain_loop and strategy:
                (loss := LLAMA.loss(model, batch)).backward()
            else:
                loss = run.backward(LLAMA.loss, batch)
            losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
        adapter = {name: whole(each) for name, each in model.named_parameters() if each.requires_grad}
        return losses, adapter, then and then(run, model)


def on_ranks(ranks, build, *args, **options):
    models = [build() for _ in range(ranks)]  # Loading sets the default dtype of all threads.
    return on_threads(ranks, lambda comm: trained(models[comm.rank], *args, **options))


def assert_alike(results, expected, tolerance=1e-4):
    for losses, adapter, _ in results:
        torch.testing.assert_close(losses, expected[0][-len(losses) :], rtol=tolerance / 10, atol=0)
        assert distance(adapter, expected[1]) <= tolerance


def logits(model):
    with torch.no_grad():  # In eval mode, bitsandbytes has other kernels for a CPU.
        return model.train()(input_ids=BATCH["input_ids"]).logits


def case(mark, kind, strategy, ranks, build=None, **options):
    name = "-".join(map(str, [kind, strategy, ranks, *(build or ()), *options]))
    return pytest.param(kind, strategy, ranks, build or {}, options, marks=mark, id=name)


@pytest.mark.parametrize(
    ("kind", "strategy", "ranks", "build", "options"),
    [
        case(slow, "nf4 double", "zero3", 3),
        case(slow, "nf4 bf16", "zero3", 2, {"prepare": True}, precision="bf16"),
        case(slow, "fp4", "zero1", 2, {"prepare": False}, plain_loop=True),
        case(slow, "int8", "ddp", 2, plain_loop=True),
        case(slow, "torchao int8", "zero2", 3, plain_loop=True),
        case(slow, "torchao nf4", "zero3", 2, {"prepare": False}, precision="bf16"),
        case(full, "fp4", "zero3", 2, {"dora": True}),
        case(full, "nf4", "zero2", 2, micro_batches=2),
        case(full, "nf4", "zero3", 2, {"bias": "all"}, recompute=True),
        case(full, "nf4 bf16", "ddp", 3, {"prepare": False, "dtype": torch.bfloat16}, plain_loop=True),
        case(full, "fp4 double", "ddp", 3, {"prepare": True}, sync=sw.sync.Exact()),
        case(full, "int8", "zero3", 3, {"prepare": False}, precision="bf16", plain_loop=True),
        case(full, "int8", "zero2", 2, {"prepare": True}, micro_batches=2),
        case(full, "torchao int8", "ddp", 2, {"prepare": True}, precision="bf16"),
        case(full, "torchao int4", "zero3", 3, recompute=True),
        case(full, "torchao int4", "zero1", 2, micro_batches=2),
        case(full, "torchao nf4", "zero1", 3, plain_loop=True),
    ],
)
def test_qlora_equals_one_process_on_local_rows(base, kind, strategy, ranks, build, options):
    expected = trained(qlora(base, kind, **build), **options)

    with logged("eager.local_blocks") as records, logged("engine.batch_group") as gathers:
        results = on_ranks(ranks, lambda: qlora(base, kind, **build), strategy, **options)

    assert_alike(results, expected, 2e-2 if "precision" in options or "bf16" in kind else 1e-4)
    # Quantised or not, a checkpoint's hook and a reentrant one's function keep what is around them global.
    blocks = {None: "model.model.model", False: "layers.0", True: ("self_attn", "mlp")}[build.get("prepare")]
    assert {way for name, way in ways_of(records) if name.endswith(blocks)} == {"local"}
    assert not gathers


@full
@on(["shm"], [2])
def test_qlora_equals_one_process_under_each_strategy_on_processes(crew, base):
    for kind in ("nf4 double", "torchao int8"):
        expected = trained(qlora(base, kind))
        for strategy in STRATEGIES:
            assert_alike(crew.run(lambda _, k, s: trained(qlora(base, k), s), kind, strategy), expected)


@pytest.mark.parametrize(
    "kind",
    [
        *(pytest.param(kind, marks=slow) for kind in ("nf4 double", "torchao int8")),
        *(pytest.param(kind, marks=full) for kind in ("int8", "torchao nf4")),
    ],
)
@pytest.mark.filterwarnings("error::shardwise.ShardwiseWarning")
def test_qlora_resumes_on_other_ranks_and_exports_its_adapter(base, kind, tmp_path):
    def save(run, model):
        run.evaluate(LLAMA.loss, [run.split(BATCH)])  # It must leave the weights as they are.
        run.save(tmp_path / "ckpt", frozen=False)

    def export(run, model):
        run.save(tmp_path / "ckpt", frozen=False)
        run.export(tmp_path / "live")
        with run.gathered():
            return logits(model)

    expected = trained(qlora(base, kind))
    on_ranks(2, lambda: qlora(base, kind), "zero3", [0], then=save)
    results = on_ranks(3, lambda: qlora(base, kind), "zero2", [1, 2], load=tmp_path / "ckpt", then=export)

    assert_alike(results, expected)
    assert command(tmp_path / "ckpt", tmp_path / "offline").exit_code == 0
    for folder in (tmp_path / "live", tmp_path / "offline"):
        assert {path.name for path in folder.iterdir()} == {
            "adapter_config.json",
            "adapter_model.safetensors",
        }
        assert all("lora_" in key for key in load_file(folder / "adapter_model.safetensors"))
        loaded = peft.PeftModel.from_pretrained(pretrained(base, kind), folder)
        torch.testing.assert_close(logits(loaded), results[0][2])


@slow
def test_what_was_trained_in_the_base_goes_with_the_adapter(base, tmp_path):
    def export(run, model):
        with pytest.warns(sw.ShardwiseWarning, match="also holds the base's tensors that are not quantised"):
            run.export(tmp_path)
        return logits(model)

    model = qlora(base, "nf4")
    model.base_model.model.model.norm.requires_grad_(True)
    *_, expected = trained(model, "zero3", [0], then=export)

    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(pretrained(base, "nf4"), tmp_path)), expected
    )


@slow
def test_an_adapter_never_overwrites_its_quantised_base(base):
    with sw.distribute(qlora(base, "nf4")) as run, pytest.raises(sw.CheckpointError, match="its base model"):
        run.export(base, overwrite=True)

    assert (base / "model.safetensors").exists()


# --- Small models without PEFT ---


def small(kind, seed=0):
    """A trained layer on each side of a frozen one."""
    with _seeding:
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 2))
        if kind == "4 bits":
            model[1] = bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
        elif kind == "outliers":
            model[1] = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=1.5).to("cpu")
        elif kind == "one scale":
            config = ao.Int8DynamicActivationInt8WeightConfig(
                granularity=ao.PerTensor(), set_inductor_config=False
            )
            ao.quantize_(model[1], config)
        elif kind == "torchao":
            ao.quantize_(model[1], ao.Int8WeightOnlyConfig(set_inductor_config=False))
    model[1].requires_grad_(False)
    return model


ROWS = torch.arange(20.0).view(5, 4).sin() * torch.arange(1, 6)[:, None]
both_libraries = pytest.mark.parametrize("kind", ["4 bits", "torchao"])


@pytest.mark.parametrize("kind", ["outliers", "one scale"])
def test_rows_that_are_quantised_together_get_one_devices_result(kind):
    def script(_):
        with sw.distribute(model := small(kind).eval()) as run, torch.no_grad():
            return [run.gather(model(run.split(ROWS))) for _ in range(2)]

    with torch.no_grad():
        expected, apart = (model := small(kind).eval())(ROWS), model(ROWS[:3])

    assert not torch.allclose(expected[:3], apart, atol=1e-4)
    torch.testing.assert_close(on_threads(2, script), [[expected] * 2] * 2)


def test_gradients_pass_a_4_bit_layer_after_one_rank_has_evaluated_it():
    def script(comm):
        with sw.distribute(model := small("4 bits")) as run:
            with run.gathered(), torch.no_grad():
                if comm.rank == 0:
                    model.eval()(ROWS)
            model.train()(run.split(ROWS)).square().mean().backward()
            return whole(model[0].weight.grad)

    (model := small("4 bits"))(ROWS).square().mean().backward()

    torch.testing.assert_close(on_threads(2, script), [model[0].weight.grad] * 2)


@both_libraries
def test_the_full_state_dict_is_a_copy_of_the_models_own(kind):
    def plain(state_dict):
        return {key: plain_tensors(value) for key, value in state_dict.items()}

    def script(_):
        with sw.distribute(model := small(kind)) as run:
            state_dict = run.full_state_dict()
            plain_tensors(model[1].weight)[0].zero_()
            return plain(state_dict)

    assert_same(on_threads(2, script), [plain(small(kind).state_dict())] * 2)


@pytest.mark.parametrize(("kind", "least"), [("4 bits", 64 * 32), ("torchao", 64 * 64)])
def test_the_summary_counts_the_quantised_bytes(kind, least):
    with sw.distribute(small(kind)[1]) as run:
        assert least < run.summary().ranks[0].memory.parameters < 2 * least


@both_libraries
def test_ranks_with_other_quantised_weights_are_refused(kind):
    def script(comm):
        with pytest.raises(sw.UsageError, match=r"1\.weight is quantised, and on rank 2 it differs"):
            sw.distribute(small(kind, seed=comm.rank // 2))

    on_threads(3, script)


@both_libraries
def test_a_checkpoint_loads_only_onto_the_same_quantised_weights(kind, tmp_path):
    with sw.distribute(small(kind)) as run:
        run.save(tmp_path)

    for other, message in ((small(kind, 1), r"other values for 1\.weight"), (small(None), "quantised there")):
        with sw.distribute(other) as run, pytest.raises(sw.CheckpointError, match=message):
            run.load(tmp_path)


@pytest.mark.parametrize(("factor", "loads"), [(1 + 1e-6, True), (2, False)])
def test_scales_may_differ_only_by_rounding(factor, loads, tmp_path):
    with sw.distribute(small("4 bits")) as run:
        run.save(tmp_path)
    model = small("4 bits")
    model[1].weight.quant_state.state2.absmax *= factor

    with (
        sw.distribute(model) as run,
        contextlib.nullcontext() if loads else pytest.raises(sw.CheckpointError),
    ):
        assert run.load(tmp_path) == {}


def test_a_write_to_a_quantised_weight_is_not_lost_in_silence(tmp_path):
    def script(comm):
        with sw.distribute(model := small("4 bits")) as run:
            model[1].weight.data[0] += comm.rank
            with pytest.raises(sw.UsageError, match=r"1\.weight is quantised, and the change"):
                run.save(tmp_path)

    on_threads(2, script)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "tp=2"}, "Use a data-parallel strategy"),
        ({"strategy": "auto"}, "Use a data-parallel strategy"),
        ({"init": lambda _: None}, "must have all its values"),
    ],
)
def test_what_cannot_take_quantised_weights_is_refused(options, message):
    def script(_):
        with pytest.raises(sw.UsageError, match=message):
            sw.distribute(small("4 bits"), **options)

    on_threads(2, script)


def test_a_quantised_weight_cannot_be_trained():
    with pytest.raises(sw.UsageError, match="weight is quantised, and so cannot be trained"):
        sw.distribute(bnb.nn.Linear8bitLt(4, 4, has_fp16_weights=True))
    for kind, name, message in (("torchao", "weight", "cannot be trained"), ("4 bits", "bias", "was frozen")):
        with sw.distribute(model := small(kind)):
            getattr(model[1], name).requires_grad_(True)
            with pytest.raises(sw.UsageError, match=message):
                model(ROWS)


def test_a_trained_bias_that_its_layer_would_convert_is_refused():
    with pytest.raises(sw.UsageError, match="would convert its trained bias"):
        sw.distribute(bnb.nn.Linear4bit(64, 64, compute_dtype=torch.bfloat16).to("cpu"))


def test_only_an_adapter_is_exported(tmp_path):
    with sw.distribute(small("torchao")) as run, pytest.raises(sw.UsageError, match="only as a PEFT adapter"):
        run.export(tmp_path)
