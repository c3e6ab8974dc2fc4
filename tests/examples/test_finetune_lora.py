import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.cli.commands import SHARDWISE, execute
from tests.examples.checking import assert_check_passes

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_lora.py"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(SCRIPT))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Llama with a tokenizer of bytes."""
    from tokenizers.pre_tokenizers import ByteLevel

    folder = tmp_path_factory.mktemp("model")
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=TEMPLATE).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokens), **sizes, initializer_range=0.2, eos_token_id=0)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def chats(tmp_path):
    """Prompts and replies of several lengths, so that ranks pad and count differently."""
    with (path := tmp_path / "chats.jsonl").open("w") as file:
        for number in range(8):
            turns = {"user": f"Is {7**number} odd?", "assistant": "Arr" + "!" * (number % 3)}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    return path


def assert_trains_and_exports(example, chats, *flags, **variables):
    output = chats.with_name("adapter")
    result = execute(*SHARDWISE, "run", "-n", 2, SCRIPT, chats, *flags, "--output", output, **variables)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", result.stdout)]
    replies = re.findall(r"reply: (.*)", result.stdout)
    assert len(replies) == len(losses) == 3
    assert losses[-1] < losses[0] - 1

    tokenizer, model = example.load(str(output))  # The stock from_pretrained.
    _, held_out = example.read_chats(chats, tokenizer, 100)
    assert example.loss_fn(model, example.collate(held_out)).item() == pytest.approx(losses[-1], abs=1e-3)
    assert repr(example.reply(model, tokenizer, held_out[0][0])) == replies[-1] != replies[0]
    assert not (output / "base").exists()


@pytest.mark.slow
def test_the_export_replies_as_the_trained_model_did(example, folder, chats):
    flags = ["--model", folder, "--batch-size", 3, "--epochs", 4, "--lr", 0.01, "--report-every", 7]
    assert_trains_and_exports(example, chats, *flags, HF_HUB_OFFLINE="1")


@pytest.mark.full
def test_the_real_model_learns_in_a_few_steps(example, chats):
    try:
        example.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except SystemExit as error:
        pytest.skip(str(error))
    flags = ["--batch-size", 4, "--epochs", 2, "--lr", 0.002, "--report-every", 2]
    assert_trains_and_exports(example, chats, *flags)


@pytest.mark.full
def test_check_passes_it(folder, chats):
    assert_check_passes(chats.parent, SCRIPT, chats, "--model", folder, "--batch-size", 3, "--lr", 0.01)


def test_mistakes_are_explained(example, folder, chats):
    tokenizer, _ = example.load(str(folder))
    first = chats.read_text().splitlines()[0]
    for text, words in {
        first: "at least two conversations",
        f"{first}\n\nHello": "line 3, column 1 is not JSON",
        first.replace("messages", "turns"): "line 1 is not a conversation",
        first.replace("user", "User"): "the role 'User' is none of",
        first.replace('"Arr"', "null"): "assistant has no text",
        first.replace("content", "text", 1): "user has no text",
        first.replace("assistant", "user"): "must end with the assistant's reply",
        first.replace("Arr", "r" * 100): "raise --max-length",
    }.items():
        chats.write_text(text)
        with pytest.raises(SystemExit, match=words):
            example.read_chats(chats, tokenizer, 100)
    chats.write_text(first, encoding="utf-16")
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        example.read_chats(chats, tokenizer, 100)
