import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from tests.cli.commands import SHARDWISE, execute
from tests.examples.checking import assert_check_passes
from tests.hf import scripts

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_sft.py"
PROMPT, COMPLETION = "w1 w2", " w7 w7 w9"


@pytest.fixture
def folder(tmp_path):
    scripts.llama().save_pretrained(tmp_path / "model")
    scripts.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def examples(tmp_path):
    lines = (json.dumps({"prompt": PROMPT + " w3" * (at % 3), "completion": COMPLETION}) for at in range(7))
    (path := tmp_path / "examples.jsonl").write_text("\n".join(lines))
    return path


def assert_the_result_loads_and_has_learnt(examples, model, *flags, **variables):
    output = examples.with_name("adapter")
    flags = "--model", model, "--output", output, "--batch-size", 2, "--report-every", 1, *flags
    result = execute(*SHARDWISE, "run", "-n", 2, SCRIPT, examples, *flags, **variables)
    assert result.returncode == 0, result.stderr
    epochs = re.findall(r"\{'loss':.*'epoch': '?([\d.]+)", result.stdout)
    assert epochs[:2] == ["0.5", "1"], "Seven examples are two batches of four, and one rank reports them."

    tokens = transformers.AutoTokenizer.from_pretrained(output)(PROMPT + COMPLETION, return_tensors="pt")
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(
            tokens.input_ids, labels=tokens.input_ids
        ).loss
        for each in (model, output)
    )
    assert after < before - 0.3
    assert not (output / "base").exists()


def test_the_stock_loader_reads_the_adapter(folder, examples):
    assert_the_result_loads_and_has_learnt(examples, folder, "--lr", 0.02, HF_HUB_OFFLINE="1")


@pytest.mark.full
def test_the_real_model_learns_in_a_few_steps(examples):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(str(error))
    assert_the_result_loads_and_has_learnt(examples, name, "--lr", 0.002, "--epochs", 2)


@pytest.mark.full
def test_check_passes_it(folder, examples):
    assert_check_passes(examples.parent, SCRIPT, examples, "--model", folder, "--batch-size", 2, "--lr", 0.01)


def test_files_as_people_save_them(examples):
    read, clean = runpy.run_path(SCRIPT)["read_examples"], examples.read_text()
    expected = read(examples).to_list()
    examples.write_bytes(f"\ufeff{clean}\n\n".replace("\n", "\r\n").encode())
    assert read(examples).to_list() == expected
    for text, words in {
        f"{clean}\nHello": "line 8, column 1",
        f"{clean}\n[]": "line 8 is",
        "": "empty",
    }.items():
        examples.write_text(text)
        with pytest.raises(SystemExit, match=f"examples.jsonl.* {words}"):
            read(examples)
