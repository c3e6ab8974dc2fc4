"""The names that a fragment of the manual takes for granted."""

import sys

import torch
import transformers
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.layout import Mesh, Replicate, Shard, redistribution
from tests import zoo


def build_model():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=zoo.VOCABULARY, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


_MAKERS = {
    "sys": lambda _: sys,
    "torch": lambda _: torch,
    "sw": lambda _: sw,
    "DataLoader": lambda _: DataLoader,
    "build_model": lambda _: build_model,
    "model": lambda names: names["build_model"](),
    "optimizer": lambda names: torch.optim.AdamW(names["model"].parameters()),
    "scheduler": lambda names: torch.optim.lr_scheduler.LinearLR(names["optimizer"]),
    "loss_fn": lambda _: zoo.own_loss,
    "dataset": lambda _: [{"input_ids": row, "labels": row} for row in zoo.text(70)["input_ids"]],
    "tokenizer": lambda _: lambda text: [byte % zoo.VOCABULARY for byte in text.encode()],
    "batch": lambda _: zoo.text(64, 8),
    "other_batch": lambda _: zoo.text(5, 6),
    "epochs": lambda _: 2,
    "run": lambda names: sw.distribute(names["model"], names["optimizer"]),
    "batches": lambda names: names["run"].batches(names["dataset"], 32),
    # For the pages on layouts and rules.
    "rank": lambda names: names.comm.rank,
    "mesh": lambda names: Mesh.of(ranks=names.comm.world_size),
    "comm": lambda names: names.comm,
    "shape": lambda names: (names.comm.world_size, 3),
    "redistribution": lambda _: redistribution,
    "source": lambda _: (Shard(0),),
    "target": lambda _: (Replicate(),),
    "piece": lambda _: torch.ones(1, 3),
}


class Prelude(dict):
    """Globals that are made as they are first read, since a fragment may want its model undistributed."""

    def __init__(self, comm):
        self.comm = comm

    def __missing__(self, name):
        self[name] = _MAKERS[name](self)
        return self[name]
