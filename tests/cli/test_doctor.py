import importlib.util
import re
import tomllib
from pathlib import Path

import psutil
import pytest

from shardwise._utils.wording import EXTRAS, TORCH
from shardwise.tools import doctor
from shardwise.tools.doctor import Status
from tests.cli.commands import assert_refused, shardwise
from tests.launch.jobs import needs_mpi


def report_of(result):
    """For each subject, its status and all that is said of it."""
    entries = re.findall(r"^(ok|missing|broken) +(.{14}) (.*(?:\n {23}.*)?)", result.stdout, re.MULTILINE)
    return {subject.strip(): (status, words) for status, subject, words in entries}


@pytest.mark.slow
def test_tries_every_backend():
    result = shardwise("doctor", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout
    assert "\x1b" not in result.stdout
    report = report_of(result)
    assert {"python", "torch", "cores", "memory", "GPUs", "huge pages", "extra hf"} <= report.keys()
    for backend in ("shm", "gloo", "threads", *["mpi"] * bool(importlib.util.find_spec("mpi4py"))):
        assert report[backend] == ("ok", "all_reduce verified on 2 ranks")
    assert report["nccl"][0] == "missing"
    assert re.search("pip install|nvidia-smi", report["nccl"][1])


@pytest.mark.slow
@needs_mpi
def test_a_broken_backend_and_a_missing_one_that_was_asked_for_both_fail(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('libmpi.so is gone')")
    flags = ["--backend", "mpi", "--backend", "nccl"]
    result = shardwise("doctor", *flags, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert_refused(result, "Not working: mpi, nccl.", status=1)
    report = report_of(result)
    assert report["mpi"][0] == "broken"
    assert "libmpi.so is gone" in report["mpi"][1]
    assert 'pip install "mpi4py' in report["mpi"][1]
    assert "shm" not in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError('libtorch.so is gone')", "ImportError: libtorch.so is gone"),
        ("import os; os.kill(os.getpid(), 9)", "crashed: Killed"),
        ("import time; time.sleep(600)", "no answer in 2 s"),
    ],
)
def test_a_broken_torch_is_a_finding(tmp_path, source, words):
    (tmp_path / "torch.py").write_text(f"import os; open('pid', 'w').write(str(os.getpid()))\n{source}")
    result = shardwise("doctor", "--timeout", 2, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert_refused(result, "Not working: torch.", status=1)
    assert words in report_of(result)["torch"][1]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("name", "detail"), [("not-installed", "is not installed"), ("psutil", "is older than 100.1")]
)
def test_a_missing_or_old_extra_gives_its_install_line(monkeypatch, name, detail):
    monkeypatch.setitem(EXTRAS, "video", {"click": "8", name: "100.1"})
    finding = doctor.check_extra("video")
    assert finding.status is Status.MISSING
    assert re.fullmatch(f"{name} .*{detail}", finding.detail)
    assert finding.remedy == f'Run: pip install "click>=8" "{name}>=100.1"'


def test_install_lines_ask_for_what_the_project_declares():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ours = {extra: [f"{name}>={oldest}" for name, oldest in own.items()] for extra, own in EXTRAS.items()}
    assert ours == {extra: own for extra, own in project["optional-dependencies"].items() if extra != "dev"}
    assert TORCH in project["dependencies"]


def test_huge_pages(tmp_path):
    setting = tmp_path / "enabled"
    assert doctor.huge_pages(setting).status is Status.MISSING
    setting.write_text("always madvise [never]\n")
    assert "echo madvise" in doctor.huge_pages(setting).remedy
    setting.write_text("always [madvise] never\n")
    assert doctor.huge_pages(setting).status is Status.OK
