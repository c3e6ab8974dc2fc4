"""Exports load without Shardwise."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.manifest import read_manifest
from shardwise.cli import main
from tests.checkpoint.legs import Course, assert_same, on_threads, trained
from tests.crew import on
from tests.training.models import LLAMA, llama


class Mixed(nn.Module):
    """Tied, strided and empty weights, with types of every width in an awkward order."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.half_, self.norm = nn.Linear(3, 1).bfloat16(), nn.BatchNorm1d(3)
        self.conv = nn.Conv2d(2, 5, 3).to(memory_format=torch.channels_last)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.scalar, self.nothing = nn.Parameter(torch.rand(())), nn.Parameter(torch.empty(0, 2))


def command(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


@pytest.mark.slow
@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_both_ways_give_the_models_own_state_dict(crew, strategy, tmp_path):
    torch.manual_seed(0)
    expected = Mixed().state_dict()

    def script(comm):
        torch.manual_seed(comm.rank)
        with sw.distribute(Mixed(), strategy=strategy) as run:
            run.save(tmp_path / "ckpt")
            run.export(tmp_path / "live")
            assert_same(load_file(tmp_path / "live/model.safetensors"), expected)
        with sw.distribute(Mixed(), strategy=strategy) as run:
            run.load(tmp_path / "ckpt")
            assert_same(run.full_state_dict(), expected)

    crew.run(script)

    assert command(tmp_path / "ckpt", tmp_path / "offline").exit_code == 0
    live, offline = (tmp_path / name / "model.safetensors" for name in ("live", "offline"))
    assert live.read_bytes() == offline.read_bytes()
    Mixed().load_state_dict(load_file(offline))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_from_pretrained_takes_an_export_whole_or_split(tmp_path):
    from transformers import AutoModelForCausalLM

    # Threads cannot build them at the same time: transformers patches torch.nn.init meanwhile.
    task = dataclasses.replace(LLAMA, build=[llama() for _ in range(3)].pop)
    output = tmp_path / "model"

    def script(_):
        with trained(course=Course(task)) as (run, _, _):
            run.save(tmp_path / "ckpt")
            run.export(output)
            return run.full_state_dict()

    def check():
        model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
        assert not any(report.values())
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same(dict(model.state_dict()), dict(expected))

    expected = on_threads(3, script)[0]
    check()

    (output / "tokenizer.json").write_text("{}")
    result = command(tmp_path / "ckpt", output, "--max-shard-size", "8K")
    assert result.output == f"Exported save-000001 to {output}\n"
    files = set(json.loads((output / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2
    others = {"config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json"}
    assert {path.name for path in output.iterdir()} == files | others
    check()


class Counting(nn.Linear):
    """With extra state of the kind that `make` gives, and entries that a hook adds and replaces."""

    def __init__(self, make=lambda count: count, count=0):
        super().__init__(3, 5)
        self.state = make(count)
        self.register_state_dict_post_hook(self.amend)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    @staticmethod
    def amend(module, state, *rest):
        state.update(weight=state["weight"].detach(), doubled=2 * state["bias"], version="2")


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "auto"])
def test_every_key_of_a_state_dict_is_kept(crew, strategy, tmp_path):
    def script(_):
        torch.manual_seed(0)
        with sw.distribute(Counting(count=7), strategy=strategy) as run:
            run.save(tmp_path / "ckpt")
            run.export(tmp_path / "live")

    crew.run(script)

    assert command(tmp_path / "ckpt", tmp_path / "offline").exit_code == 0
    torch.manual_seed(0)
    expected = dict(Counting(count=7).state_dict())
    others = {key: expected.pop(key) for key in ("_extra_state", "version")}
    for folder in (tmp_path / "live", tmp_path / "offline"):
        assert_same(load_file(folder / "model.safetensors"), expected)
        assert json.loads((folder / "extra_state.json").read_text()) == others


@pytest.mark.filterwarnings("ignore:.*which the model does not use")
@pytest.mark.parametrize("make", [int, torch.tensor, lambda n: {"seen": (n, torch.full((2,), n))}])
def test_weights_bring_their_extra_state(make, tmp_path):
    with sw.distribute(Counting(make, 7)) as run:
        run.export(tmp_path)
    model = Counting(make)

    sw.distribute(model, weights=tmp_path).close()

    assert_same(model.state, make(7))


def test_an_entry_that_no_file_can_hold_is_an_error_once_the_weights_are_written(tmp_path):
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(lock=object()))

    with sw.distribute(model, strategy="ddp") as run:
        run.save(tmp_path / "ckpt")
        with pytest.raises(sw.CheckpointError, match=r"not complete\. It lacks lock"):
            run.export(tmp_path)

    assert_same(load_file(tmp_path / "model.safetensors"), {"weight": model.weight, "bias": model.bias})


def test_a_checkpoint_of_the_first_release_is_exported_whole(tmp_path):
    source = Path(__file__).parent / "format-1"
    checkpoint = open_newest(source)

    assert command(source, tmp_path).exit_code == 0

    expected = {key: checkpoint.read(f"model/{key}") for key in ("weight", "bias")}
    assert_same(load_file(tmp_path / "model.safetensors"), expected)


def step(operation, *arguments):
    return {"keys": {"weight": "made"}, "conversions": {"made": [operation, list(arguments), {}]}}


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"stem": "../outside"}, 1),
        ({"configs": {"../outside.json": "{}", "sitecustomize.py": ""}}, 0),
        ({"a_later_addition": 1}, 0),
        (step("save", {"$tensor": "model/weight"}, "outside"), 1),
        (step("clone", "outside"), 1),
        (step("clone", {"$tensor": "made"}), 1),
        (step("view", {"$tensor": "model/weight"}, 1000), 1),
        ({"pretrained": {"model/absent": ["file", "key"]}}, 1),
    ],
)
def test_a_manifest_chooses_no_file_and_no_code(changes, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sw.distribute(nn.Linear(2, 2)) as run:
        run.save("ckpt")
    folder = open_newest(tmp_path / "ckpt").path
    manifest = read_manifest(folder)
    manifest.values["model"]["export"] |= changes
    (folder / "manifest.json").unlink()
    manifest.write(folder)

    result = command("ckpt", "model")

    assert (result.exit_code, "is malformed" in result.output) == (status, bool(status))
    written = {str(path) for path in Path().rglob("*") if path.parts[0] != "ckpt"}
    assert written == (set() if status else {"model", "model/model.safetensors"})


def test_the_command_explains_a_missing_or_damaged_checkpoint(tmp_path):
    result = command(tmp_path / "ckpt", tmp_path / "model")
    assert (result.exit_code, result.output.split(" in ")[0]) == (1, "Error: There is no checkpoint")

    with trained() as (run, _, _):
        run.save(tmp_path / "ckpt")
        run.save(tmp_path / "ckpt")
    (tmp_path / "ckpt/save-000002/rank-00000.safetensors").unlink()
    result = command(tmp_path / "ckpt", tmp_path / "model")

    assert result.exit_code == 0
    assert "rank-00000.safetensors is missing. Falling back to the older save-000001" in result.stderr
