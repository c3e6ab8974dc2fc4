"""The export of a PEFT model loads with the stock `from_pretrained`, and is the trained model."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

import shardwise as sw
from tests.checkpoint.legs import on_threads
from tests.checkpoint.test_export import command
from tests.training.models import LLAMA, llama, texts

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

BATCH = default_collate(texts(4))
ADAPTER = {"adapter_config.json", "adapter_model.safetensors"}


@pytest.fixture
def pretrained(tmp_path):
    torch.manual_seed(0)
    llama().save_pretrained(tmp_path / "pretrained")
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")


def lora(**options):
    return peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def logits(model):
    return model.eval()(input_ids=BATCH["input_ids"]).logits.detach()


def train_and_export(build, folder):
    """On two ranks. Returns the trained model's outputs."""
    models = [build(), build()]  # Threads cannot load them at the same time.
    before = logits(models[0])

    def script(comm):
        model = models[comm.rank].train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        with sw.distribute(model, optimizer, "zero3") as run:
            for batch in run.batches(texts(8), 4):
                run.backward(LLAMA.loss, batch)
                optimizer.step()
                optimizer.zero_grad()
            run.save(folder.with_name("ckpt"))
            run.export(folder)
            with run.gathered():
                return logits(model)

    after = on_threads(2, script)[0]
    assert (after - before).abs().max() > 0.01
    return after


def assert_loads_as(folder, expected):
    for loader in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        torch.testing.assert_close(logits(loader.from_pretrained(folder)), expected)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def wrapped(base):
    return peft.get_peft_model(base, lora(use_dora=True, modules_to_save=["model.norm"]))


def named(base):
    model = peft.get_peft_model(base, lora(), adapter_name="policy")
    model.add_adapter("default", lora(r=2, inference_mode=True))
    return model


def injected(base):
    base.add_adapter(lora())
    return base


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [wrapped, named, injected])
def test_over_a_pretrained_base_only_the_adapter_is_written(pretrained, adapt, tmp_path):
    pretrained().save_pretrained(tmp_path / "live")  # An earlier export, which must not show through.

    expected = train_and_export(lambda: adapt(pretrained()), tmp_path / "live")

    assert names_in(tmp_path / "live") - {"generation_config.json"} == ADAPTER
    assert_loads_as(tmp_path / "live", expected)
    assert command(tmp_path / "ckpt", tmp_path / "offline").exit_code == 0
    for name in ADAPTER:
        assert (tmp_path / "live" / name).read_bytes() == (tmp_path / "offline" / name).read_bytes()


def from_scratch(_):
    torch.manual_seed(1)
    return wrapped(llama())


def thawed(base):
    model = peft.get_peft_model(base, lora())
    base.model.norm.requires_grad_(True)
    return model


def resized(base):
    base.resize_token_embeddings(56, mean_resizing=False)
    return peft.get_peft_model(base, lora())


def pissa(base):
    return peft.get_peft_model(base, lora(init_lora_weights="pissa"))


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [from_scratch, thawed, resized, pissa])
def test_a_base_that_is_not_to_be_had_elsewhere_is_written_too(pretrained, adapt, tmp_path):
    expected = train_and_export(lambda: adapt(pretrained()), tmp_path / "live")

    assert names_in(tmp_path / "live") == ADAPTER | {"base"}
    assert_loads_as(tmp_path / "live", expected)
    assert command(tmp_path / "ckpt", tmp_path / "split", "--max-shard-size", "8K").exit_code == 0
    assert "model.safetensors.index.json" in names_in(tmp_path / "split/base")
    assert_loads_as(tmp_path / "split", expected)


@pytest.mark.parametrize("weights", ["pretrained", "tuned", None])
def test_a_base_built_on_meta_is_written_unless_it_got_its_own_weights(pretrained, weights, tmp_path):
    torch.manual_seed(1)
    llama().save_pretrained(tmp_path / "tuned")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "pretrained")
    with torch.device("meta"):
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), lora())

    def init(module):
        for parameter in module.parameters(recurse=False):
            torch.nn.init.normal_(parameter, std=0.1)

    with sw.distribute(model, weights=weights and tmp_path / weights, init=init) as run:
        run.export(tmp_path / "live")
        assert_loads_as(tmp_path / "live", logits(model))
    assert (tmp_path / "live/base").exists() == (weights != "pretrained")


def prefixed(base):
    return peft.get_peft_model(base, peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))


@pytest.mark.parametrize("adapt", [wrapped, thawed, prefixed])
def test_an_export_spares_the_base_models_own_folder(pretrained, adapt, tmp_path):
    before = {path: path.read_bytes() for path in (tmp_path / "pretrained").iterdir()}

    with (
        sw.distribute(adapt(pretrained())) as run,
        pytest.raises(sw.UsageError, match="holds the base model"),
    ):
        run.export(tmp_path / "pretrained")

    assert {path: path.read_bytes() for path in (tmp_path / "pretrained").iterdir()} == before


def test_an_adapter_is_not_laid_over_a_later_export(pretrained, tmp_path):
    with sw.distribute(wrapped(pretrained())) as run:
        run.export(tmp_path / "model")
    with sw.distribute(pretrained()) as run:
        run.export(tmp_path / "model")

    assert names_in(tmp_path / "model") == names_in(tmp_path / "pretrained")


def test_an_adapter_of_another_kind_is_kept_whole_with_a_warning(pretrained, tmp_path):
    model = prefixed(pretrained())
    pretrained().save_pretrained(tmp_path / "model")

    with sw.distribute(model) as run, pytest.warns(sw.ShardwiseWarning, match="from_pretrained cannot load"):
        run.export(tmp_path / "model")

    model.load_state_dict(load_file(tmp_path / "model/model.safetensors"))
    assert "config.json" not in names_in(tmp_path / "model")
