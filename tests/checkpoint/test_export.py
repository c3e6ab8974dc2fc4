"""Exports load without Shardwise."""

import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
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


def test_from_pretrained_takes_an_export_whole_or_split(tmp_path):
    from transformers import AutoModelForCausalLM

    llama()  # Threads cannot import transformers at the same time.
    output = tmp_path / "model"

    def script(_):
        with trained(course=Course(LLAMA)) as (run, _, _):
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


def test_a_folder_that_cannot_be_written_is_every_ranks_error(tmp_path):
    (tmp_path / "file").write_text("mine")

    def script(_):
        with trained() as (run, _, _):
            with pytest.raises(sw.CheckpointError, match=r"Cannot export to .*file"):
                run.export(tmp_path / "file")
            run.export(tmp_path / "model")

    on_threads(2, script)

    assert (tmp_path / "file").read_text() == "mine"
    assert "stem.weight" in load_file(tmp_path / "model/model.safetensors")


def test_entries_that_a_hook_makes_are_named_as_left_out(tmp_path):
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(version="2"))

    with sw.distribute(model) as run, pytest.warns(sw.ShardwiseWarning, match="export lacks version"):
        run.export(tmp_path)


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
