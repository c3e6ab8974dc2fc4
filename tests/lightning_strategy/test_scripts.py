"""What a script for one device does around its steps: preparing data, writing, and reading results."""

import csv
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, random_split
from torch.utils.tensorboard import SummaryWriter

import shardwise as sw
from tests.crew import Crew, on
from tests.lightning_strategy.modules import (
    TOKENS,
    Language,
    assert_as_one_process,
    build,
    held_out,
    on_ranks,
    outcome_of,
    rows,
    trainer_for,
    training,
)

pytestmark = pytest.mark.slow
two = on(["shm"], [2])
full = pytest.mark.full


@two
def test_setup_splits_alike_after_prepare_data_has_drawn(crew):
    class Splitting(Language):
        def prepare_data(self):
            torch.rand(3)

        def setup(self, stage):
            self.rows, _ = random_split(rows(12), [8, 4])

    def script(strategy, devices):
        trainer, model = trainer_for(strategy, max_epochs=1), build(Splitting)
        model.train_dataloader = lambda: DataLoader(model.rows, 2 * devices)
        trainer.fit(model)
        return outcome_of(trainer)

    assert_as_one_process(crew, script)


@two
def test_predictions_are_written_and_counted_once(crew, tmp_path):
    def script(strategy, devices):
        path = tmp_path / str(strategy)

        class Appending(BasePredictionWriter):
            def write_on_batch_end(self, trainer, module, prediction, indices, batch, *_):
                with path.open("a") as file:
                    print(*batch["ids"][:, 0].tolist(), file=file)
                trainer.strategy.barrier()

        trainer = trainer_for(strategy, callbacks=Appending(), enable_checkpointing=False)
        logits = torch.cat([each["logits"] for each in trainer.predict(build(), held_out(2 * devices))])
        matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=TOKENS)
        matrix.update(logits[:, 0], torch.arange(9))
        return [list(map(int, path.read_text().split())), matrix.compute()]

    assert_as_one_process(crew, script)


@two
@pytest.mark.parametrize("log_graph", [False, pytest.param(True, marks=full)])
def test_every_rank_may_log_a_batch_and_read_the_logs(crew, tmp_path, log_graph):
    class Showing(Language):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            board = self.logger.experiment
            assert isinstance(board, SummaryWriter) == self.trainer.is_global_zero
            board.add_histogram("ids", batch["ids"], batch_idx)
            board.add_histogram("weights", values=self.embedding.weight, global_step=batch_idx)

    def script(strategy, devices):
        board, table = (
            kind(tmp_path / str(strategy), kind.__name__) for kind in (TensorBoardLogger, CSVLogger)
        )
        board._log_graph, model = log_graph, build(Showing)
        model.example_input_array = torch.zeros(1, 6, dtype=torch.long)
        trainer_for(strategy, logger=[board, table], max_steps=2).fit(model, training(3 * devices))
        events = EventAccumulator(board.log_dir, {"histograms": 0}).Reload()
        assert events.Tags()["graph"] == log_graph
        sums = [each.histogram_value.sum for name in ("ids", "weights") for each in events.Histograms(name)]
        lines = list(csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))
        return [sums, len(lines)]

    assert_as_one_process(crew, script)


@two
@pytest.mark.parametrize("strategy", ["tp=2", pytest.param("pp=2", marks=full)])
def test_a_captured_validation_step_need_return_nothing(crew, strategy):
    class Collecting(Language):
        on_validation_batch_end = lightning.LightningModule.on_validation_batch_end

        def loss(self, batch):
            logits = self(batch["ids"])
            return logits.square().mean(), logits

        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch):
            loss, logits = self.loss(batch)
            self.log("held_out", loss)
            self.outputs.append(logits)

        def on_validation_epoch_end(self):
            self.log("spread", torch.cat(self.outputs).std())

    def script(strategy, devices):
        trainer = trainer_for(strategy, max_epochs=1)
        trainer.fit(build(Collecting), training(3 * devices, 6), held_out(2 * devices, 8))
        return outcome_of(trainer)

    assert_as_one_process(crew, script, strategy)


@two
def test_a_layer_that_setup_builds_again_is_named(crew):
    class Rebuilding(Language):
        def setup(self, stage):
            self.body = nn.Linear(8, 8)

    def script():
        (trainer := trainer_for("zero3", max_steps=1)).fit(model := build(Rebuilding), training(3))
        with pytest.raises(sw.UsageError, match=r"body\.weight is new .* only if it is missing"):
            trainer.test(model, held_out(2))

    on_ranks(crew, script)


@two
def test_lightning_does_not_hide_an_error_of_the_loader(crew):
    class Unequal(Language):
        def train_dataloader(self):
            return DataLoader(rows(8, seed=self.global_rank), 2)

    def script():
        with pytest.raises(sw.UsageError, match="same dataset"):
            trainer_for("zero3").fit(build(Unequal))

    on_ranks(crew, script)


@full
def test_reading_a_batch_on_rank_0_alone_has_a_remedy():
    class Peeking(Language):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.trainer.is_global_zero:
                batch["ids"].tolist()

    def script():
        with pytest.raises(sw.CollectiveMismatch, match=r"run\.gather\(tensor\), or enter run\.gathered"):
            trainer_for("zero3").fit(build(Peeking), training(3))

    crew = Crew("shm", 2)
    try:
        on_ranks(crew, script)
    finally:
        crew.stop()
