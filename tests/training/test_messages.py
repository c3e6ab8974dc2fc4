"""What `predict` and a graph strategy's batches can hold, given that no rank unpickles what another sends."""

import collections
import dataclasses
import datetime
import enum
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.engine.global_batch import GlobalBatch
from tests.crew import on
from tests.launch.test_exposure import Touch

CPU = torch.device("cpu")


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Found:
    scores: object
    notes: object = None


class Sign(enum.Enum):
    PLUS = 1


def results(model, x):
    from transformers.modeling_outputs import CausalLMOutput

    y, ids = model(x), x[:, 0].int().tolist()
    return collections.OrderedDict(
        named=Pair(y, (y + 1, None)),
        record=Found(y, [f"row {each}" for each in ids]),
        output=CausalLMOutput(logits=y),
        best=y.max(1),
        numbers=[(each, float("inf"), 1j, b"\0", np.float16(each), Sign.PLUS) for each in ids],
        others=[{1: Path("a"), "$day": datetime.date(2020, 1, 1 + each)} for each in ids],
        ragged=[torch.full((each + 4,), each, dtype=torch.bfloat16)[::2] for each in ids],
        arrays=[np.array(["a" * each] * (each + 4), dtype=object if each else str) for each in ids],
    )


@on(["shm"], [2])
def test_predict_keeps_every_type_even_on_a_rank_with_no_rows(crew):
    def script(comm):
        import transformers.modeling_outputs  # noqa: F401

        x, model = torch.arange(3.0)[:, None], nn.Linear(1, 2)
        nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
        with torch.no_grad():
            expected = repr(results(model, x))
        with sw.distribute(model) as run:
            for cut in (0, 2):
                assert repr(run.predict(results, (x[:cut], x[cut:])[comm.rank])) == expected

    crew.run(script)


@on(["shm"], [2])
def test_what_cannot_be_sent_is_refused_on_every_rank(crew, tmp_path):
    def script(comm):
        def with_own_class(model, x):
            return collections.namedtuple("OnlyHere", "y")(model(x))

        x = torch.ones(comm.rank, 1)
        with sw.distribute(nn.Linear(1, 1), batch="local") as run:
            with pytest.raises(sw.UsageError, match=r"rank 1's result .* result\['own'\]\[0\] is a Touch"):
                run.predict(lambda model, x: {"own": [Touch(tmp_path / "ran")]}, x)
            with pytest.raises(sw.UsageError, match=r"rank 0 cannot read .*OnlyHere.* defined on every rank"):
                run.predict(with_own_class, x)
            assert len(run.predict(lambda model, x: model(x), x)) == 1

    crew.run(script)
    assert not (tmp_path / "ran").exists()


@on(["shm"], [2])
def test_a_pickle_from_a_peer_is_never_loaded(crew, tmp_path):
    data = pickle.dumps(Touch(tmp_path / "ran"))

    def script(comm):
        class SendsPickle:
            """This rank's communicator, with a pickle in place of each message."""

            def __getattr__(self, name):
                return getattr(comm, name)

            def _compare(self, note, label):
                return comm._compare(note[:1] + data if b"a long name" in note else note, label)

        batch = {"x": torch.ones(1), "names": ["a long name " * 100]}
        with pytest.raises(
            sw.UsageError, match=r"rank 1's batch\['names'\]: it is not in Shardwise's format"
        ):
            GlobalBatch(SendsPickle() if comm.rank else comm, batch, CPU, "backward()")

    try:
        crew.run(script)
    finally:
        assert not (tmp_path / "ran").exists()


@on(["shm"], [2])
def test_a_rank_with_no_rows_learns_the_form_of_a_batch(crew):
    def script(comm):
        from transformers import BatchEncoding

        def batch(count):
            tokens = BatchEncoding({"ids": torch.ones(count, 3, requires_grad=True)})
            return {
                "tokens": tokens,
                "names": np.array(["a", "b"], object)[:count],
                "scale": (torch.ones(()),),
            }

        whole = GlobalBatch(comm, batch(2) if comm.rank else None, CPU, "backward()").with_own_rows()[0]
        assert (whole["tokens"].ids.shape, whole["tokens"].ids.requires_grad) == ((2 * comm.rank, 3), True)
        assert whole["names"].tolist() == ["a", "b"]
        # Any object will do that both ranks have.
        whole = GlobalBatch(comm, batch(2 * comm.rank) | {"reduce": torch.sum}, CPU, "backward()")
        assert whole.with_own_rows()[0]["reduce"] is torch.sum

    crew.run(script)
