"""What users install. The wheel is built from the sdist, so a file that either lacks is missed."""

import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

from tests.cli.commands import execute

ROOT = Path(__file__).parents[2]


def succeed(*command, cwd):
    result = execute(*command, cwd=cwd, PYTHONPATH="")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


@pytest.mark.slow
def test_the_demo_trains_from_an_installed_wheel(tmp_path):
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=ROOT)
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    [source] = (tmp_path / "source").iterdir()
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source)
    [wheel] = tmp_path.glob("*.whl")

    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    succeed(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=tmp_path)
    [installed] = home.glob("lib/*/site-packages/shardwise")
    assert files_in(installed) == files_in(ROOT / "src/shardwise")

    # This lends torch and the rest. It does not run that folder's own .pth files, which lead to the checkout.
    (installed.parent / "lent.pth").write_text(sysconfig.get_path("purelib"))
    output = succeed(home / "bin/shardwise", "demo", "-n", 2, "--backend", "shm", "--steps", 2, cwd=tmp_path)
    assert "step 2/2" in output
