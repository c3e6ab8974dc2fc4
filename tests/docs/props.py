"""The files that a block of the manual takes for granted."""

import gzip
import shutil

from PIL import Image

from shardwise.plan.presets import parse_strategy
from tests.docs.pages import ROOT
from tests.docs.prelude import build_model

_SCRIPT = """\
import torch

import shardwise as sw

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters())
run = sw.distribute(model, optimizer)
for batch in run.batches(torch.ones(24, 4), batch_size=8):
    run.backward(lambda model, batch: model(batch).square().mean(), batch)
    optimizer.step()
    optimizer.zero_grad()
"""


def _photos(folder):
    for label in ("cat", "dog"):
        (folder / "photos" / label).mkdir(parents=True)
        Image.new("RGB", (32, 24)).save(folder / "photos" / label / "0.jpg")


def _corpus(folder):
    (folder / "corpus").mkdir()
    (folder / "corpus/0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "A short document."}\n' * 100))


def _checkpoint(folder):
    shutil.copytree(ROOT / "tests/checkpoint/format-1/save-000001", folder / "ckpt/save-000012")


_MAKERS = {
    "train.py": lambda folder: (folder / "train.py").write_text(_SCRIPT),
    '"photos"': _photos,
    '"corpus/': _corpus,
    "ckpt/save-000012": _checkpoint,
    'weights="model': lambda folder: build_model().save_pretrained(folder / "model"),
    'strategy="plan.json"': lambda folder: parse_strategy("zero3", 4).save(folder / "plan.json"),
}


def set_out(folder, text):
    """Makes the files that `text` mentions."""
    for mention, make in _MAKERS.items():
        if mention in text:
            make(folder)
