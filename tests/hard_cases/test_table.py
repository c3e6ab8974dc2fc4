"""Each case gives one plain process's weights, gradients and optimizer state, or the error that it names."""

import dataclasses
import re
from pathlib import Path

import pytest

import shardwise as sw
from tests.hard_cases.table import DATA, GRAPH, TABLE, Case
from tests.training.parity import Recipe, assert_traces, train

ROWS = {f"{kind}: {name}": case for kind, cases in TABLE.items() for name, case in cases.items()}
CASES = {name: case for name, case in ROWS.items() if isinstance(case, Case)}
ELSEWHERE = {name: case for name, case in ROWS.items() if name not in CASES}

CREWS = {
    ("shm", 3): DATA[:4],
    ("gloo", 3): DATA[:4] + GRAPH,
    ("shm", 4): DATA[4:],
    ("gloo", 4): DATA[4:],
    ("shm", 2): GRAPH,
}


def settings():
    for crew, strategies in CREWS.items():
        for name, case in CASES.items():
            for strategy in strategies:
                if strategy in case.strategies and crew[1] in case.ranks:
                    is_slow = case.slow or strategy != "zero3"
                    label = f"{name}-{strategy}-{crew[0]}{crew[1]}"
                    yield pytest.param(crew, name, strategy, id=label, marks=[pytest.mark.slow] * is_slow)


def refusal(comm, script, strategy):
    with pytest.raises(sw.ShardwiseError) as caught:
        train(script, strategy, comm.rank, comm.world_size)
    return str(caught.value)


def check(crew, case, script, strategy):
    for strategies, message in case.refused.items():
        if strategy in strategies:
            for error in crew.run(refusal, script, strategy):
                assert re.search(message, error)
            return
    traces = crew.run(lambda comm: train(script, strategy, comm.rank, comm.world_size))
    expected = traces[0] if case.tolerance is None else train(script, size=crew.size)
    assert_traces(traces, expected, case.tolerance or 0)


@pytest.mark.parametrize(("crew", "name", "strategy"), list(settings()), indirect=["crew"])
def test_case(crew, name, strategy):
    case = CASES[name]
    script = case.script
    if strategy in GRAPH and isinstance(script, Recipe) and not name.startswith("odd sizes"):
        script = dataclasses.replace(script, drop_last=True)  # Its last batch would take another capture.
    check(crew, case, script, strategy)


@pytest.mark.parametrize("crew", [("gloo", 2)], indirect=True, ids=["gloo2"])
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.plain_loop])
def test_case_in_a_plain_loop(crew, name, strategy):
    case = CASES[name]
    check(crew, case, dataclasses.replace(case.script, plain_loop=True, drop_last=True), strategy)


@pytest.mark.parametrize("name", ELSEWHERE)
def test_case_that_is_tested_elsewhere(name):
    file, test = ELSEWHERE[name].split("::")
    assert f"\ndef {test}(" in (Path(__file__).parents[1] / file).read_text()
