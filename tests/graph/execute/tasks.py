"""The zoo's models as training tasks."""

import functools

from tests import zoo
from tests.training.models import Task


def task(name, rows=7, length=7):
    def samples():
        batch = zoo.ZOO[name]().batch(size=rows, length=length)
        return [{key: value[row] for key, value in batch.items()} for row in range(rows)]

    return Task(functools.partial(_model, name), samples, zoo.own_loss)


def _model(name):
    return zoo.ZOO[name]().model
