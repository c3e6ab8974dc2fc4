"""In-batch negatives with the real classes of sentence-transformers, around a shrunk BERT."""

import functools

import pytest
import torch
import transformers as hf

import shardwise as sw
from tests.crew import on
from tests.training.parity import assert_parity, sgd

pytestmark = pytest.mark.slow

WORDS = ["red", "green", "blue", "cat", "dog", "fish", "runs", "swims"]
PAIRS = [(" ".join(WORDS[at % 5 :][: 1 + at % 4]), " ".join(WORDS[at % 7 :: 2 + at % 3])) for at in range(12)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    hf.BertTokenizer({token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    off = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    torch.manual_seed(0)
    hf.BertModel(hf.BertConfig(vocab_size=len(tokens), **sizes, **off)).save_pretrained(folder)
    return str(folder)


def build(folder, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses, modules

    model = SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(16)], device="cpu")
    criterion = losses.MultipleNegativesRankingLoss(model.train(), **options)

    def collate(pairs):
        return [model.preprocess(list(column)) for column in zip(*pairs, strict=True)]

    return model, collate, lambda _, batch: criterion(batch, None)


def train(world, folder, plain_loop):
    model, collate, loss_fn = build(folder)
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer)
    for batch in run.batches(PAIRS, 5, collate_fn=collate):
        world.train_on(batch, loss_fn, model, optimizer, plain_loop)


@on(["gloo", "shm"], [3, 2])
@pytest.mark.parametrize("plain_loop", [False, True], ids=["backward", "plain"])
def test_in_batch_negatives(crew, folder, plain_loop):
    assert_parity(crew, functools.partial(train, folder=folder, plain_loop=plain_loop), "zero3", 1e-4)


def gather_across_devices(comm, folder):
    model, collate, loss_fn = build(folder, gather_across_devices=True)
    with sw.distribute(model) as run, pytest.raises(sw.UsageError, match="batch='local'"):
        run.backward(loss_fn, next(iter(run.batches(PAIRS, 6, collate_fn=collate))))


@on(["gloo"], [3])
def test_its_own_gathering_is_refused(crew, folder):
    crew.run(gather_across_devices, folder)
