import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.commands import execute, torchrun
from tests.examples.checking import assert_check_passes

transformers = pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_text.py"
TEXT = "Café “naïve”\n\n    costs €3.\n"


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("finetune_text", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny GPT-2 with a tokenizer of bytes. It has no dropout, so that runs can be compared."""
    from tokenizers.pre_tokenizers import ByteLevel

    folder = tmp_path_factory.mktemp("model")
    vocabulary = {
        token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])
    }
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    zeros = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **zeros)).save_pretrained(folder)
    return folder


@pytest.mark.full
def test_python_and_torchrun_save_the_same_trained_model(example, folder, tmp_path):
    files = [tmp_path / "clean.txt", tmp_path / "from windows.txt"]
    files[0].write_text(TEXT * 12, encoding="utf-8")
    files[1].write_text(TEXT * 12, encoding="utf-16", newline="\r\n")
    flags = ["--model", folder, "--block-size", 32, "--batch-size", 5, "--epochs", 3, "--lr", 0.01]
    launchers = [(1, [sys.executable]), (2, torchrun(2))]
    curves = []
    for index, (ranks, launcher) in enumerate(launchers):
        output = tmp_path / str(index)
        result = execute(*launcher, SCRIPT, *files, *flags, "--output", output, HF_HUB_OFFLINE="1")
        assert result.returncode == 0, result.stderr
        assert result.stdout.count(f"ranks: {ranks}") == 1
        assert result.stdout.partition("A sample:")[2].strip()
        curves.append([float(loss) for loss in re.findall(r"validation loss (\S+)", result.stdout)])

        # What was saved is the trained model, whole, and it loads with no Shardwise.
        tokenizer, model = example.load(str(output), 32)
        _, held_out = example.make_blocks(files[:1] * 2, tokenizer, 32)
        loss = example.loss_fn(model, torch.stack(list(held_out)))
        assert loss.item() == pytest.approx(curves[-1][-1], abs=1e-3)

    assert curves[0][-1] < curves[0][0] - 1
    assert curves[1] == pytest.approx(curves[0], abs=2e-3)


@pytest.mark.full
def test_check_passes_it_and_keeps_its_weights_to_itself(folder, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 12, encoding="utf-8")
    flags = ["--model", folder, "--block-size", 32, "--batch-size", 7, "--lr", 0.01, "--output", "out"]
    result = assert_check_passes(tmp_path, SCRIPT, "text.txt", *flags, steps=2)
    assert "A sample:" in result.stderr, "it ran to its end, past save_pretrained"
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_mistakes_are_explained(example, folder, tmp_path):
    with pytest.raises(SystemExit, match="Give --model"):
        example.load(str(tmp_path), 32)
    with pytest.raises(SystemExit, match="--block-size 32 or less"):
        example.load(str(folder), 33)
    tokenizer, _ = example.load(str(folder), 32)
    with pytest.raises(SystemExit, match="no file at"):
        example.make_blocks([tmp_path / "a"], tokenizer, 32)
    (tmp_path / "a").write_text(TEXT, encoding="cp1252")
    with pytest.raises(SystemExit, match=r"line 1 has .* name its encoding"):
        example.make_blocks([tmp_path / "a"], tokenizer, 32)
    with pytest.raises(SystemExit, match="fills one block"):
        example.make_blocks([tmp_path / "a"], tokenizer, 32, "cp1252")
