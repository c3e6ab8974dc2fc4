import copy
import itertools
import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardwise as sw
from tests.crew import on
from tests.data.helpers import resumed_on_other_ranks, seeded

pytest.importorskip("pyarrow")

# With the separator, the first two fill a row each, so that one rank has no row of several documents.
LENGTHS = [15, 15, 3, 9, 1, 6, 12, 4, 2, 7, 5]


def corpus(folder, texts):
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder / "a.jsonl"


def texts_of(lengths):
    return ["".join(random.Random(n).choices("abcdefgh", k=length)) for n, length in enumerate(lengths)]


def test_a_row_has_positions_that_restart_and_labels_within_documents(tmp_path):
    dataset = sw.data.PackedText(corpus(tmp_path, ["ab", "cdefghijk", "l"]), str.encode, 8, separator=1)
    assert [{name: list(map(int, value)) for name, value in row.items()} for row in dataset] == [
        {
            "input_ids": [*b"ab\1jk\1l\1"],
            "position_ids": [0, 1, 2, 0, 1, 2, 0, 1],
            "labels": [-100, *b"b\1", -100, *b"k\1", -100, 1],
            "use_cache": [],
        },
        {
            "input_ids": [*b"cdefghij"],
            "position_ids": [*range(8)],
            "labels": [-100, *b"defghij"],
            "use_cache": [],
        },
    ]
    with pytest.raises(sw.DataError, match="nothing to predict"):
        sw.data.PackedText(corpus(tmp_path, ["a", ""]), str.encode, 8)


@seeded
@given(st.lists(st.integers(0, 30), max_size=20), st.integers(2, 12))
def test_every_token_but_a_documents_first_is_predicted_once(tmp_path_factory, lengths, size):
    numbers = iter(range(256, 10_000))
    texts = ["".join(chr(next(numbers)) for _ in range(length)) for length in [2, *lengths]]
    path = corpus(tmp_path_factory.mktemp("corpus"), texts)
    found = []
    for row in sw.data.PackedText(path, lambda text: list(map(ord, text)), size):
        starts = [*(row["position_ids"] == 0).nonzero().flatten().tolist(), size]
        for start, end in itertools.pairwise(starts):
            ids, labels = row["input_ids"][start:end].tolist(), row["labels"][start:end].tolist()
            assert row["position_ids"][start:end].tolist() == list(range(end - start))
            assert labels == [-100, *(token or -100 for token in ids[1:])]
            found.append("".join(chr(token) for token in ids if token))
    assert all(text in found for text in texts if 2 <= len(text) <= size)
    assert all(any(part in text for text in texts) for part in found)
    assert sorted("".join(part[1:] for part in found)) == sorted("".join(text[1:] for text in texts))


def test_little_is_padding(tmp_path):
    generator = random.Random(0)
    lengths = [2 + int(generator.lognormvariate(3.5, 1)) for _ in range(2000)]
    dataset = sw.data.PackedText(corpus(tmp_path, ["a" * length for length in lengths]), str.encode, 256)
    assert sum(lengths) > 0.99 * 256 * len(dataset)


def test_documents_begin_as_the_tokenizer_begins_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    path, vocabulary = corpus(tmp_path, ["ab"]), {"a": 0, "b": 1, "<|endoftext|>": 2, "<s>": 3}
    for adds, expected in [(False, [0, 1, 2, 0]), (True, [3, 0, 1, 2])]:
        tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], bos_token="<s>")
        tokenizer.add_bos_token = adds
        assert sw.data.PackedText(path, tokenizer, 4)[0]["input_ids"].tolist() == expected


def test_an_epoch_resumes_on_other_ranks(tmp_path):
    dataset = sw.data.PackedText(corpus(tmp_path, texts_of(LENGTHS * 3)), str.encode, 16)
    resumed, whole = resumed_on_other_ranks(dataset, lambda run, batch: run.gather(batch["labels"]).tolist())
    assert resumed == whole
    assert sorted(row for batch in whole for row in batch) == sorted(
        row["labels"].tolist() for row in dataset
    )


# --- The loss and the gradients are those of the documents run apart ---


def llama(attention="sdpa"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=128, initializer_range=0.3, attn_implementation=attention, **sizes
    )
    assert config.use_cache
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def loss_fn(model, batch):
    return model(**batch).loss


def run_apart(model, texts):
    model, rows = copy.deepcopy(model), [torch.tensor([[*text.encode(), 1]]) for text in texts]
    total = sum(model(input_ids=row, labels=row).loss * (row.numel() - 1) for row in rows)
    (loss := total / sum(row.numel() - 1 for row in rows)).backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_stock_loader_and_model_keep_documents_apart(tmp_path, attention):
    model, texts = llama(attention), texts_of(LENGTHS)
    (batch,) = DataLoader(sw.data.PackedText(corpus(tmp_path, texts), str.encode, 16, separator=1), 64)
    expected, _ = run_apart(model, texts)
    assert loss_fn(model, batch).item() == pytest.approx(expected, rel=1e-5)
    del batch["use_cache"]
    assert loss_fn(model, batch).item() != pytest.approx(expected, rel=1e-3)


def packed_step(comm, model, path, options):
    # A step of plain SGD leaves the gradients in the parameters, whatever their layout.
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with sw.distribute(model, optimizer, **options) as run:
        (batch,) = run.batches(sw.data.PackedText(path, str.encode, 16, separator=1), 64)
        loss = float(run.backward(loss_fn, batch))
        optimizer.step()
        with run.gathered():
            return loss, {name: before[name] - each.detach() for name, each in model.named_parameters()}


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "ddp"},
        {"strategy": "zero3", "micro_batches": 2},
        {"strategy": "ddp", "micro_batches": 2, "batch": "local"},
        pytest.param({"strategy": "tp=2", "micro_batches": 2}, marks=pytest.mark.full),
        pytest.param({"strategy": "pp=2", "micro_batches": 2}, marks=pytest.mark.full),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_packed_rows_train_as_the_documents_do_apart(crew, tmp_path, options):
    model, texts = llama(), texts_of(LENGTHS)
    expected_loss, expected = run_apart(model, texts)
    for loss, gradients in crew.run(packed_step, model, corpus(tmp_path, texts), options):
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)
