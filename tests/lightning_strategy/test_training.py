"""The oracle is Lightning's stock Trainer in one process, with the batch of all the ranks."""

import logging

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, IterableDataset, default_collate

import shardwise as sw
from tests.crew import on
from tests.lightning_strategy.modules import (
    Adversarial,
    Language,
    Scheduled,
    assert_as_one_process,
    assert_equal,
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


def fit(strategy, devices, kind=Language, **options):
    trainer = trainer_for(strategy, **options)
    trainer.fit(build(kind), training(3 * devices), None if kind is Adversarial else held_out(2 * devices))
    return outcome_of(trainer)


@two
@pytest.mark.parametrize(
    "strategy", ["zero3", *(pytest.param(each, marks=full) for each in ("ddp", "zero1", "zero2", "tp=2"))]
)
def test_fit_with_accumulation_and_clipping(crew, strategy):
    assert_as_one_process(
        crew, fit, strategy, kind=Scheduled, accumulate_grad_batches=3, gradient_clip_val=0.5
    )


@two
def test_clipping_by_value(crew):
    assert_as_one_process(crew, fit, max_epochs=1, gradient_clip_val=0.02, gradient_clip_algorithm="value")


@two
def test_manual_optimization_with_two_optimizers(crew):
    assert_as_one_process(crew, fit, kind=Adversarial)


@full
@two
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 0.03), ("64-true", 1e-6)])
def test_precision(crew, precision, tolerance):
    assert_as_one_process(crew, fit, tolerance=tolerance, precision=precision, max_epochs=1)


@full
@two
def test_a_loss_scale_skips_the_same_steps(crew):
    def script(strategy, devices):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        weights = fit(strategy, devices, plugins=plugin, gradient_clip_val=0.5)["weights"]
        assert scaler.get_scale() == 2.0**8
        return weights

    assert_as_one_process(crew, script, tolerance=0.01)


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.seen = batch_indices


@two
@pytest.mark.parametrize("strategy", ["zero3", pytest.param("tp=2", marks=full)])
def test_every_call_one_after_another_and_with_a_new_trainer(crew, strategy):
    def script(strategy, devices):
        model, writer = build(), Indices("epoch")
        model.example_input_array = torch.zeros(1, 6, dtype=torch.long)
        trainer = trainer_for(strategy, max_epochs=1, enable_model_summary=True)
        results = [trainer.validate(model, held_out(2 * devices), verbose=False)]
        trainer.fit(model, training(3 * devices))
        results += [trainer.test(model, held_out(2 * devices), verbose=False)]
        trainer = trainer_for(strategy, max_epochs=1, callbacks=writer, enable_checkpointing=False)
        predictions = trainer.predict(model, held_out(2 * devices))
        assert {type(each["logits"]) for each in predictions} == {torch.Tensor}
        trainer.fit(model, training(3 * devices))
        assert hasattr(writer, "seen") == trainer.is_global_zero
        seen = trainer.strategy.broadcast(getattr(writer, "seen", None))
        return [results, predictions, seen, outcome_of(trainer)]

    assert_as_one_process(crew, script, strategy)


@two
def test_a_global_batch_size_also_scales_the_other_loaders(crew):
    def script(strategy, sizes):
        trainer = trainer_for(strategy and sw.lightning.Strategy(strategy, global_batch_size=9), max_epochs=1)
        trainer.fit(model := build(), training(sizes[0]), held_out(sizes[1]))
        return [trainer.test(model, held_out(sizes[1]), verbose=False), outcome_of(trainer)]

    assert_equal(on_ranks(crew, script, "zero3", (6, 2)), [script(None, (9, 3))] * 2)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(15))


@two
@pytest.mark.parametrize("kind", ["stream", "batch sampler", "several", "ours"])
def test_other_loaders(crew, kind):
    class Paired(Language):
        def training_step(self, batch):
            return sum(self.loss(each)[0] for each in batch.values())

    class Ours(Language):
        def train_dataloader(self):
            return self.trainer.strategy.run.batches(rows(15), 4)

        def val_dataloader(self):
            return self.trainer.strategy.run.batches(rows(9, seed=1), 4)

    def script(strategy, devices):
        trainer, model, validation = (
            trainer_for(strategy, limit_train_batches=3),
            build(),
            held_out(2 * devices),
        )
        if kind == "stream":
            loader = DataLoader(Stream(), 3 * devices)
        elif kind == "batch sampler":
            parts = [[0, 1], [2], [3, 4, 5], [6]] if strategy else [[0, 1, 2], [3, 4, 5, 6]]
            loader = DataLoader(rows(7), batch_sampler=parts)
        elif kind == "several":
            model, loader = build(Paired), {"long": training(3 * devices), "short": training(devices, 4)}
        elif strategy:
            model, loader, validation = build(Ours), None, None
        else:
            loader = DataLoader(rows(15), 4)
        trainer.fit(model, loader, validation)
        return outcome_of(trainer)

    assert_as_one_process(crew, script)


@two
def test_finished_batches_are_global(crew):
    class Finished:
        def __iter__(self):
            return (default_collate(rows(5, seed)) for seed in range(3))

    def script(strategy):
        trainer = trainer_for(strategy, max_epochs=1)
        with pytest.warns(sw.ShardwiseWarning, match="finished") if strategy else torch.enable_grad():
            trainer.fit(build(), Finished())
        return outcome_of(trainer)

    assert_equal(on_ranks(crew, script, "zero3"), [script(None)] * 2)


@two
def test_no_metric_counts_a_row_twice(crew):
    class Counting(Language):
        def __init__(self):
            super().__init__()
            self.seen = torchmetrics.CatMetric()

        def test_step(self, batch):
            self.seen(batch["ids"][:, 0])
            (made_now := torchmetrics.SumMetric()).update(len(batch["ids"]))
            self.log("rows", made_now.compute(), reduce_fx="sum", sync_dist=True)
            self.log("gathered", self.all_gather(batch["ids"]).sum().float())
            return self(batch["ids"])

    def script(strategy, devices):
        results = trainer_for(strategy).test(model := build(Counting), held_out(2 * devices), verbose=False)
        assert results[0]["rows"] == 9
        return [results, model.seen.compute().tolist()]

    assert_as_one_process(crew, script)


@two
def test_children_run_on_local_rows(crew):
    def script():
        logger, messages = logging.getLogger("shardwise.eager.local_blocks"), []
        logger.setLevel(logging.DEBUG)
        logger.addFilter(keep := lambda record: messages.append(record.getMessage()))
        try:
            trainer_for("zero3", max_steps=3).fit(build(), training(3))
        finally:
            logger.removeFilter(keep)
            logger.setLevel(logging.NOTSET)
        return messages

    assert on_ranks(crew, script) == [["embedding runs on local rows", "body runs on local rows"]] * 2


@two
def test_loggers_write_once(crew, tmp_path):
    def script():
        loggers = [CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")]
        trainer_for("zero3", logger=loggers, max_epochs=1).fit(build(), training(3))

    on_ranks(crew, script)
    (table,) = tmp_path.rglob("metrics.csv")
    assert len(table.read_text().splitlines()) == 1 + 4 + 1
    assert len(list(tmp_path.rglob("events.*"))) == 1


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"batch": "local"}, "run.local"),
        ({"sync": sw.sync.LocalSGD()}, "local SGD"),
        ({"precision": "fp16"}, "16-mixed"),
        ({"strategy": "zero4"}, "zero4"),
        ({"recompile": True}, "no argument recompile"),
        ({"global_batch_size": 0}, "positive integer"),
    ],
)
def test_arguments_are_refused_at_once(options, remedy):
    with pytest.raises(sw.ShardwiseError, match=remedy):
        sw.lightning.Strategy(**options)


@two
def test_what_cannot_work_is_refused_before_training(crew):
    def script():
        with pytest.raises(sw.UsageError, match="automatic optimization"):
            trainer_for("tp=2").fit(build(Adversarial), training(3))
        with pytest.raises(sw.UsageError, match="accumulate_grad_batches"):
            trainer_for(sw.lightning.Strategy(micro_batches=2)).fit(model := build(), training(3))
        with pytest.raises(sw.UsageError, match="stays distributed"):
            trainer_for("ddp").fit(model, training(3))
        sampler = torch.utils.data.DistributedSampler(rows(8))
        with pytest.raises(sw.UsageError, match="DistributedSampler"):
            trainer_for("zero3").fit(build(), DataLoader(rows(8), 2, sampler=sampler))

    on_ranks(crew, script)


@full
def test_the_trainer_of_pytorch_lightning_names_the_right_import():
    import pytorch_lightning

    with pytest.raises(ValueError, match="`import lightning`"):
        pytorch_lightning.Trainer(strategy=sw.lightning.Strategy())
