"""The example, through its Slurm script. Slurm's two commands are stand-ins that run it on this host."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tests.examples.checking import assert_check_passes
from tests.training.parity import distance

ROOT = Path(__file__).parents[2]
STAND_INS = {
    "srun": f'shift 2; exec "{sys.executable}" -m shardwise run -n 2 "$@"',
    "scontrol": 'if [ "$1" = show ]; then echo localhost; else echo "scontrol $*"; fi',
}


@pytest.mark.full
def test_a_job_that_runs_out_of_time_is_queued_again_and_ends_as_an_unbroken_one(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def flags(name):
        folders = ["--checkpoints", tmp_path / name / "ckpt", "--output", tmp_path / name]
        return [*folders, "--epochs", "2", "--save-every", "10"]

    command = ["bash", "examples/preemptible.sbatch", *flags("broken")]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | slurm, stdout=subprocess.PIPE, text=True
    ) as job:
        assert job.stdout.readline() == "Starting at step 0, with a world size of 2\n"
        assert job.stdout.readline().startswith("step 10: loss")
        [launcher] = psutil.Process(job.pid).children()
        launcher.terminate()
        output = job.stdout.read()
    assert job.returncode == 143
    [stopped_at] = re.findall(r"Stopped at step (\d+).*\nscontrol requeue 7\n$", output)

    script = [sys.executable, ROOT / "examples/preemptible.py"]
    resumed = subprocess.check_output([*script, *flags("broken")], text=True, timeout=120)
    subprocess.check_output([*script, *flags("unbroken")], timeout=120)

    assert resumed.startswith(f"Starting at step {stopped_at}, with a world size of 1\n")
    assert "Finished at step 256" in resumed
    actual, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("broken", "unbroken"))
    assert distance(actual, expected) < 1e-4


@pytest.mark.full
def test_check_passes_it_and_keeps_its_saves_to_itself(tmp_path):
    assert_check_passes(tmp_path, ROOT / "examples/preemptible.py", "--save-every", 1)
    assert not list(tmp_path.iterdir())
