"""Loggers and prediction writers. Rank 0 writes for all, so all ranks first gather what it is given."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from shardwise.lightning.hooks import replaced, require
from shardwise.run.frameworks import whole
from shardwise.run.run import Run
from shardwise.state.sharded_tensor import is_sharded


def share_folders(trainer: Trainer) -> None:
    """Each rank would number its `log_dir` after those that exist, of which rank 0 has just made one."""
    loggers = _in_folders(trainer)
    versions = trainer.strategy.broadcast([each.version for each in loggers if trainer.is_global_zero])
    for logger, version in zip(loggers, versions, strict=False):  # A script may give only rank 0 a logger.
        require(logger, "_version")
        vars(logger)["_version"] = version


def flush(trainer: Trainer) -> None:
    """So that any rank may read the logs once the Trainer has returned."""
    for logger in _in_folders(trainer):
        logger.save()
    trainer.strategy.barrier()


def _in_folders(trainer: Trainer) -> list[CSVLogger | TensorBoardLogger]:
    return [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]


@contextlib.contextmanager
def writing_once(trainer: Trainer, run: Run) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stock: Any = TensorBoardLogger.experiment
        gathering = property(lambda logger: _Experiment(stock.fget(logger)))
        stack.enter_context(replaced(TensorBoardLogger, "experiment", gathering))
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger) and getattr(logger, "_log_graph", False):
                stack.enter_context(replaced(logger, "log_graph", run.gathered()(logger.log_graph)))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, BasePredictionWriter):
                for name in ("write_on_batch_end", "write_on_epoch_end"):
                    write = functools.partial(_write_predictions, getattr(callback, name))
                    stack.enter_context(replaced(callback, name, write))
        yield


def _write_predictions(write: Callable[..., None], trainer: Trainer, model: object, *values: Any) -> None:
    values, strategy = whole(values), trainer.strategy
    if trainer.is_global_zero:
        with (
            replaced(strategy, "barrier", lambda name=None: None),
            replaced(strategy, "broadcast", lambda obj, src=0: obj),
        ):
            write(trainer, model, *values)
    strategy.barrier()


class _Experiment:
    """Stands for rank 0's SummaryWriter, and for the dummy of the other ranks, which would read nothing."""

    _writer: object

    def __init__(self, writer: object) -> None:
        vars(self)["_writer"] = writer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._writer)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._writer, name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_writer"), name)
        if not name.startswith("add_") or name == "add_graph":
            return found

        def add(*args: Any, **kwargs: Any) -> Any:
            return found(*map(_plain, args), **{key: _plain(each) for key, each in kwargs.items()})

        return add


def _plain(value: Any) -> Any:
    return value.detach().full_tensor() if is_sharded(value) else value
