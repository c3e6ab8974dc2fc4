"""`shardwise rules check`, as a user meets it."""

import json
import random
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from shardwise.cli import main

GATE = """
import torch
import shardwise as sw

@torch.library.custom_op("{space}::gate", mutates_args=())
def gate(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).softmax(-1)

sw.rules.register(gate, "{rule}")
"""


@pytest.fixture
def shardwise(tmp_path, monkeypatch, own_rules):
    """Runs the command in this process, where torch is imported only once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    yield lambda *args: CliRunner().invoke(main, ["rules", "check", *args])
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_nansum_is_correct_and_complete(shardwise, tmp_path):
    result = shardwise("nansum", "--json", "report.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "report.json").read_text())["nansum"]
    assert report["correct"] > 93
    assert report["incorrect"] == report["missing"] == []
    assert "\x1b" not in result.output


@pytest.mark.slow
def test_dtensor_wrongly_passes_a_partial_sum_through_nansum(shardwise, tmp_path):
    result = shardwise("nansum", "--dtensor", "--json", "report.json")
    assert result.exit_code == 1
    assert "Incorrect for nansum: P(sum) -> P(sum)" in result.output
    report = json.loads((tmp_path / "report.json").read_text())["nansum"]
    (found,) = (each for each in report["incorrect"] if each["strategy"] == "P(sum) -> P(sum)")
    assert "nan" in str(found["pieces"])


@pytest.mark.slow
def test_dtensor_is_not_blamed_for_a_rule_that_is_right(shardwise):
    assert shardwise("mm", "--dtensor").exit_code == 0


@pytest.mark.full
def test_a_composite_function_is_checked_through_its_parts(shardwise):
    result = shardwise("nanmean")
    assert result.exit_code == 0
    assert {"nansum", "div.Tensor"} <= set(result.output.split())


@pytest.mark.full
def test_a_part_without_a_rule_is_not_passed_over(shardwise, tmp_path):
    shardwise("linalg_det", "--json", "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["_linalg_det"]["status"] == "no rule"


def test_a_rule_that_never_ran_fails_the_command_even_beside_one_that_did(shardwise, tmp_path):
    (tmp_path / "unrun.py").write_text(GATE.format(space="unrun", rule="m _k, 9 _n -> m _n"))
    result = shardwise("dot", "unrun.gate", "--load", "unrun.py")
    assert result.exit_code == 2
    assert "Nothing was checked for unrun.gate" in result.output


@pytest.mark.slow
def test_a_gpu_operator_is_not_called_validated(shardwise):
    result = shardwise("_scaled_dot_product_efficient_attention")
    assert "Operators: 1 stand-in." in result.output
    assert "Needs a GPU" in result.output


def test_a_custom_rule_is_loaded_and_checked(shardwise, tmp_path):
    (tmp_path / "right.py").write_text(GATE.format(space="right", rule="m _k, _k _n -> m _n"))
    result = shardwise("--load", "right.py")
    assert result.exit_code == 0, result.output
    assert "Operators: 1 validated." in result.output

    (tmp_path / "wrong_gate.py").write_text(GATE.format(space="wrong", rule="m k, k n -> m n"))
    result = shardwise("wrong::gate", "--load", "wrong_gate")
    assert result.exit_code == 1
    assert "Incorrect for wrong.gate: R, S1 -> S1" in result.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nansun"], "Did you mean nansum"),
        ([""], "There is no operator"),
        (["add_"], "Name a functional variant"),
        (["linalg_qr"], "has no rule"),
        (["mm", "--json", "nowhere/report.json"], "nowhere is not a folder"),
        (["--load", "absent.py"], "There is no file absent.py"),
        (["--load", "no_such_module"], "ModuleNotFoundError"),
        (["--load", "json"], "registered no rule"),
    ],
)
def test_a_mistake_gets_its_remedy(shardwise, args, message):
    result = shardwise(*args)
    assert result.exit_code == 2
    assert message in result.output


def test_checking_leaves_the_random_generators_alone(shardwise):
    from shardwise.validate.samples import from_examples

    from_examples.cache_clear()
    before = torch.get_rng_state(), random.getstate()
    shardwise("dot")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert not torch.backends.flags_frozen()


def test_help_does_not_import_torch():
    code = (
        "import sys; from shardwise.cli import main\n"
        "main(['rules', 'check', '--help'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
