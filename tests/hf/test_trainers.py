"""Each trainer on several ranks, against the stock class in one process."""

import pytest
import torch

from tests.crew import on
from tests.hf import scripts
from tests.hf.scripts import Job

pytestmark = pytest.mark.slow

TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}


def assert_same(outcome, expected, **tolerance):
    assert [list(each) for each in outcome["logs"]] == [list(each) for each in expected["logs"]]
    torch.testing.assert_close(outcome, expected, **tolerance or TOLERANCE, check_dtype=False)


def compare(crew, base, script, options, arguments=None, **tolerance):
    """Returns the bytes of the largest gather of rows."""
    expected = script(Job(base / "one", None, 2 * crew.size, arguments or {}))
    results = crew.run(scripts.on_ranks, script, Job(base / "many", options, 2, arguments or {}))
    for outcome, _ in results:
        assert_same(outcome, expected, **tolerance)
    return max(gathered for _, gathered in results)


@on(["shm"], [2])
@pytest.mark.parametrize(
    "script",
    [
        *(scripts.causal, scripts.causal_with_lora, scripts.subclass, scripts.classifier_on_streams),
        *(scripts.seq2seq, scripts.sft, scripts.sft_with_lora, scripts.dpo, scripts.dpo_with_lora),
        *(scripts.grpo, scripts.grpo_with_lora),
    ],
)
def test_weights_and_logs_are_the_stock_trainers(crew, base, script):
    print("GATHERED", compare(crew, base, script, {"strategy": "zero3"}))


@on(["shm"], [2])
@pytest.mark.parametrize("script", [scripts.causal, scripts.sft])
@pytest.mark.parametrize("strategy", ["tp=2", "auto"])
def test_graph_strategies(crew, base, script, strategy):
    compare(crew, base, script, {"strategy": strategy})
