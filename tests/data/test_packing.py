import contextlib
import copy
import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.data.tokenizer import last_token
from shardwise.engine import document_check
from tests.crew import on
from tests.data.helpers import errors_on, resumed_on_other_ranks, seeded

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


@pytest.mark.parametrize("batch", [1, 100])
def test_text_from_a_chat_template_keeps_its_special_tokens(tmp_path, monkeypatch, batch):
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.setattr("shardwise.data.corpus._BATCH", batch)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "S": 1, "E": 2}, []))
    tokenizer.add_special_tokens(["SS", "EE"])
    path = corpus(tmp_path, ["SSaEE", "aEEa"])

    def row(**options):
        return sw.data.PackedText(path, tokenizer, 13, bos=3, separator=4, **options)[0]["input_ids"].tolist()

    with pytest.warns(sw.ShardwiseWarning, match="has 'SS'"):
        assert row() == row(special_tokens=False) == [3, 1, 1, 0, 2, 2, 4, 3, 0, 2, 2, 0, 4]
    assert row(special_tokens=True) == [3, 0, 4, 3, 0, 4, 0, 4, *[0] * 5]
    with pytest.raises(sw.UsageError, match="special_tokens=True needs"):
        sw.data.PackedText(path, str.encode, 4, special_tokens=True)


@pytest.mark.parametrize(
    ("library", "members", "last"),
    [
        ("tiktoken", {"special_tokens_set": {"<|endoftext|>"}, "eot_token": 7}, 7),
        ("tiktoken", {"special_tokens_set": set()}, None),
        ("sentencepiece", {"eos_id": lambda _: 2}, 2),
        ("sentencepiece", {"eos_id": lambda _: -1}, None),
    ],
)
def test_each_library_has_its_own_name_for_the_separator(library, members, last):
    assert last_token(type("Tokenizer", (), {"__module__": library, **members})()) == last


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
    assert loss_fn(model, {name: each.to("cpu") for name, each in batch.items()}) == loss_fn(model, batch)
    del batch["use_cache"]
    assert loss_fn(model, batch).item() != pytest.approx(expected, rel=1e-3)


def test_the_collator_of_trainer_takes_the_rows(tmp_path):
    transformers = pytest.importorskip("transformers")
    batch = transformers.default_data_collator(list(packed(tmp_path)))
    assert list(batch) == ["input_ids", "position_ids", "labels"]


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


# --- A model that would attend across documents is put right or refused ---

ACROSS = "attends across the documents"


class Attention(nn.Module):
    """It gives only a loss, has state and dropout, and at first its attention adds nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.config, self.seen = SimpleNamespace(use_cache=True), []
        self.embed, self.out, self.head = nn.Embedding(128, 8), nn.Linear(8, 8), nn.Linear(8, 128)
        nn.init.zeros_(self.out.weight)

    def forward(self, input_ids, labels, position_ids=None, use_cache=None):
        x, steps = F.dropout(self.embed(input_ids), 0.1, self.training), torch.arange(input_ids.shape[1])
        mask = steps[:, None] >= steps
        if position_ids is not None and use_cache is not None and not use_cache:
            document = (position_ids == 0).cumsum(1)
            mask = mask & (document[:, :, None] == document[:, None])
        x = x + self.out((x @ x.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ x)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def by_name(model, batch):
    return model(batch["input_ids"], labels=batch["labels"], position_ids=batch["position_ids"])


def without_positions(model, batch):
    return model(batch["input_ids"][:, :-1], batch["labels"][:, :-1])


def packed(folder):
    return sw.data.PackedText(corpus(folder, texts_of(LENGTHS)), str.encode, 16, separator=1)


@pytest.fixture
def tests_made(monkeypatch):
    made, test = [], document_check._attends_across
    monkeypatch.setattr(
        document_check, "_attends_across", lambda *given: made.append(test(*given)) or made[-1]
    )
    return made


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("ranks", "is_plain", "options"),
    [
        (1, True, {}),
        (2, True, {"strategy": "zero3"}),
        (2, False, {"strategy": "zero3", "micro_batches": 2}),
        (2, False, {"strategy": "ddp", "batch": "local"}),
        pytest.param(2, False, {"strategy": "tp=2", "micro_batches": 2}, marks=pytest.mark.full),
        pytest.param(2, False, {"strategy": "pp=2"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_way_of_calling_is_tested_once_and_refused_on_all_ranks(
    tmp_path, tests_made, ranks, is_plain, options
):
    # The first batch has one document a row, and in the second only the last rank's rows have several.
    rows = list(packed(tmp_path))
    rows = [*rows[:2] * 3, *rows[2:4], *rows[2:6]]

    def train(comm):
        model = Attention()
        with sw.distribute(model, **options) as run:

            def step(loss_fn, batch):
                loss_fn(model, batch).backward() if is_plain else run.backward(loss_fn, batch)

            first, second, third = run.batches(rows, 4)
            for loss_fn, batch in [(without_positions, first), (by_name, second), *[(by_name, third)] * 2]:
                step(loss_fn, batch)
            assert comm.exchange(list(tests_made)) == [[False] * ranks] * ranks
            step(without_positions, second)

    for message in errors_on(ranks, train):
        assert re.match(
            rf"Attention, as it is called at test_packing.py:\d+, {ACROSS}.* position_ids", message
        )


class Stateful(Attention):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.generator = random.Random(0)

    def forward(self, *args, **kwargs):
        self.calls += 1
        self.seen.append((random.random(), self.generator.random()))
        return super().forward(*args, **kwargs)


def test_testing_changes_nothing(tmp_path, tests_made):
    def outcome(model):
        random.seed(0)
        (loss := model(**batch)).backward()
        return loss, model.calls, model.seen, [each.grad for each in model.parameters()], torch.rand(1)

    (batch,) = DataLoader(packed(tmp_path), 64)
    expected = outcome(Stateful())
    with sw.distribute(model := Stateful(), strategy="ddp"):
        torch.testing.assert_close(outcome(model), expected, rtol=0, atol=0)
    assert tests_made == [False]


def test_rows_that_were_not_packed_are_left_alone(tmp_path, tests_made):
    packed(tmp_path)
    (ids,) = DataLoader(sw.data.TextBlocks(tmp_path / "a.jsonl", str.encode, 16, separator=1), 64)
    with sw.distribute(model := Attention(), strategy="ddp"):
        model(ids[3:], ids[3:])
    assert not tests_made


def test_a_model_that_cannot_be_tested_is_named(tmp_path):
    (batch,) = DataLoader(packed(tmp_path), 64)
    model = nn.EmbeddingBag(128, 4)
    with (
        sw.distribute(model, strategy="ddp"),
        pytest.warns(sw.ShardwiseWarning, match="output for each token"),
    ):
        model(batch["input_ids"])


def tiny(kind, dtype=torch.float32, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=128, intermediate_size=32, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::shardwise.ShardwiseWarning")
def test_transformers_cache_is_turned_off_and_its_mask_refused(tmp_path):
    model, (batch,) = llama(), DataLoader(packed(tmp_path), 64)
    expected, _ = run_apart(model, texts_of(LENGTHS))
    tensors = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
    with sw.distribute(model, strategy="ddp"):
        assert model(**tensors).loss.item() == pytest.approx(expected, rel=1e-5)
        with pytest.raises(sw.DataError, match=f"{ACROSS}.* no attention_mask, which"):
            model(**batch, attention_mask=batch["input_ids"] != 0)
        with pytest.raises(sw.DataError, match=f"{ACROSS}.* use_cache=False, and no past"):
            model(**tensors, use_cache=True)
        with pytest.raises(sw.DataError, match=f"LlamaModel, .* {ACROSS}"):
            model.model(batch["input_ids"])
        embeds = model.get_input_embeddings()(tensors.pop("input_ids"))
        assert model(inputs_embeds=embeds, **tensors).loss.item() == pytest.approx(expected, rel=1e-5)
        with pytest.raises(sw.DataError, match=ACROSS):
            model(inputs_embeds=embeds, attention_mask=torch.ones(embeds.shape[:2]), **tensors)


@pytest.mark.full
@pytest.mark.filterwarnings("error::shardwise.ShardwiseWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "options", "is_refused"),
    [
        ("bloom", {}, True),
        ("mpt", {}, True),
        ("mamba", {}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, True),
        ("gpt2", {}, False),
        ("mixtral", {}, False),
        ("mixtral", {"experts_implementation": "eager"}, False),
    ],
    ids=str,
)
def test_models_are_refused_by_what_they_do(tmp_path, tests_made, kind, options, is_refused, dtype):
    model, (batch,) = tiny(kind, dtype, **options), DataLoader(packed(tmp_path), 64)
    with sw.distribute(model, strategy="zero3"), contextlib.suppress(sw.DataError):
        model(**batch)
    assert tests_made == [is_refused]
