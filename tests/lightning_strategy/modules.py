"""LightningModules, and a Trainer that runs them with our strategy, or alone as the oracle."""

import logging
import warnings

import lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

TOKENS, WIDTH = 11, 8


def rows(count, seed=0):
    """Each has another number of targets."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(TOKENS, (count, 6), generator=generator)
    lengths = torch.randint(1, 7, (count, 1), generator=generator)
    labels = ids.roll(1, 1).masked_fill(torch.arange(6) >= lengths, -100)
    return [{"ids": row, "labels": targets} for row, targets in zip(ids, labels, strict=True)]


def training(batch_size, count=23, **options):
    return DataLoader(rows(count), batch_size, shuffle=True, **options)


def held_out(batch_size, count=9):
    return DataLoader(rows(count, seed=1), batch_size)


class Language(lightning.LightningModule):
    """Its steps call its children and read parameters, and in its loss the rows interact."""

    def __init__(self, lr=0.05, activation=nn.Tanh):
        super().__init__()
        self.save_hyperparameters(ignore=["activation"] * (activation is nn.Tanh))
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, 12), activation(), nn.Linear(12, WIDTH))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=TOKENS, ignore_index=-100)
        self.targets = torchmetrics.SumMetric()

    def forward(self, ids):
        return self.body(self.embedding(ids)) @ self.embedding.weight.T

    def loss(self, batch):
        hidden = self.body(self.embedding(batch["ids"]))
        logits, pooled = hidden @ self.embedding.weight.T, hidden.mean(1)
        own = torch.arange(pooled.shape[0])
        contrast = nn.functional.cross_entropy(pooled @ pooled.T * self.temperature, own)
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()) + contrast, logits

    def training_step(self, batch):
        loss, _ = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.log(
            "counted", (batch["labels"] >= 0).sum().float(), on_epoch=True, reduce_fx="sum", sync_dist=True
        )
        return loss

    def validation_step(self, batch):
        loss, logits = self.loss(batch)
        self.log("held_out", loss, sync_dist=True)
        return logits

    def on_validation_batch_end(self, logits, batch, batch_idx):
        self.accuracy(logits.flatten(0, 1), batch["labels"].flatten())
        self.targets.update((batch["labels"] >= 0).sum(1))
        self.log_dict({"accuracy": self.accuracy, "targets": self.targets})

    test_step, on_test_batch_end = validation_step, on_validation_batch_end

    def predict_step(self, batch):
        return {"logits": self(batch["ids"])}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Scheduled(Language):
    """It has Lightning make the training loader early."""

    def configure_optimizers(self):
        optimizers, _ = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizers[0], 1.0, 0.1, steps)
        return optimizers, [{"scheduler": scheduler, "interval": "step"}]


class Adversarial(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.embedding = nn.Embedding(TOKENS, WIDTH).requires_grad_(False)
        self.generator = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH))
        self.critic, self.head = nn.Linear(WIDTH, 4), nn.Parameter(torch.randn(4))

    def score(self, features):
        return (self.critic(features).tanh() @ self.head).mean()

    def training_step(self, batch):
        real = self.embedding(batch["ids"]).mean(1)
        fake = self.generator(torch.randn_like(real))
        for_generator, for_critic = self.optimizers()
        with self.toggled_optimizer(for_critic):
            for_critic.zero_grad()
            self.manual_backward(gap := self.score(fake.detach()) - self.score(real))
            self.clip_gradients(for_critic, 0.1, "norm")
            for_critic.step()
        for_generator.zero_grad()
        self.manual_backward(-self.score(fake))
        for_generator.step()
        self.log("gap", gap)

    def configure_optimizers(self):
        critic = [*self.critic.parameters(), self.head]
        return [torch.optim.SGD(each, 0.1, momentum=0.9) for each in (self.generator.parameters(), critic)]


class Curves(Logger):
    name, version = "curves", 0

    def __init__(self):
        super().__init__()
        self.points = []

    def log_metrics(self, metrics, step=None):
        self.points.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


def build(kind=Language, **options):
    torch.manual_seed(0)
    return kind(**options)


def trainer_for(strategy, **options):
    """With None, the stock one."""
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("error", category=sw.ShardwiseWarning)
    if isinstance(strategy, str):
        strategy = sw.lightning.Strategy(strategy)
    defaults = {"logger": Curves(), "log_every_n_steps": 1, "max_epochs": 2, "accelerator": "cpu"}
    defaults |= {"enable_model_summary": False, "inference_mode": strategy is not None}
    defaults |= {"enable_progress_bar": False, "enable_checkpointing": "callbacks" in options and None}
    return lightning.Trainer(strategy=strategy or "auto", **defaults | options)


def weights_of(trainer):
    if isinstance(trainer.strategy, sw.lightning.Strategy):
        return trainer.strategy.run.full_state_dict()
    return trainer.lightning_module.state_dict()


def outcome_of(trainer):
    return {"weights": weights_of(trainer), "curves": trainer.logger.points}


def _isolated(comm, script, *args, **kwargs):
    with warnings.catch_warnings():
        return script(*args, **kwargs)


def on_ranks(crew, script, *args, **kwargs):
    return crew.run(_isolated, script, *args, **kwargs)


def assert_equal(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_as_one_process(crew, script, strategy="zero3", tolerance=2e-5, **options):
    """`script(strategy, devices)` makes its loaders' batch sizes `devices` times as large."""
    expected = script(None, crew.size, **options)
    for found in on_ranks(crew, script, strategy, 1, **options):
        assert_equal(found, expected, tolerance)
