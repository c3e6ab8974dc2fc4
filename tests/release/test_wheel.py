"""What users install. The wheel is built from the sdist, so a file that either lacks is missed."""

import importlib.metadata
import shlex
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cli.commands import assert_refused, execute

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

pytestmark = pytest.mark.slow


def succeed(*command, cwd):
    result = execute(*command, cwd=cwd, PYTHONPATH="")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if name.startswith("shardwise/")}


def lend_requirements(distribution, packages, extras=("",)):
    """Links what pip would install with it, and nothing else, from this environment."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": each}) for each in extras):
            continue
        lent = importlib.metadata.distribution(requirement.name)
        assert requirement.specifier.contains(lent.version, prereleases=True), (requirement, lent.version)
        for top in {file.parts[0] for file in lent.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(lent.locate_file(top))
        lend_requirements(lent, packages, ("", *requirement.extras))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    [sdist] = folder.glob("*.tar.gz")
    succeed("tar", "-xf", sdist, cwd=folder)
    return folder / sdist.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def wheel(source):
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", source.parent, cwd=source)
    [built] = source.parent.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def commands(wheel, tmp_path_factory):
    """The `bin` of a new environment that has the wheel, and no extra."""
    home = tmp_path_factory.mktemp("venv")
    venv.create(home, symlinks=True)
    flags = ["--no-index", "--no-deps", "--no-compile"]
    succeed(*PIP, "--python", home / "bin/python", "install", *flags, wheel, cwd=home)
    [installed] = home.glob("lib/*/site-packages/shardwise-*.dist-info")
    lend_requirements(importlib.metadata.Distribution.at(installed), installed.parent)
    return home / "bin"


def test_the_wheel_holds_every_file(wheel):
    paths = (path for path in (ROOT / "src/shardwise").rglob("*") if "__pycache__" not in path.parts)
    assert package_in(wheel) == {
        path.relative_to(ROOT / "src").as_posix() for path in paths if path.is_file()
    }


def test_a_git_url_gives_the_same_files(source, wheel, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        succeed(*git, *words, cwd=source)
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    succeed(*PIP, "wheel", *flags, f"git+{source.as_uri()}", cwd=tmp_path)
    assert package_in(tmp_path / wheel.name) == package_in(wheel)


def test_the_demo_trains_with_no_extra(commands, tmp_path):
    output = succeed(commands / "shardwise", "demo", "-n", 2, "--backend", "shm", "--steps", 2, cwd=tmp_path)
    assert "step 2/2" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("plan gpt2 --mesh 2 --cluster h100", 2, '" "transformers>='),
        ("run -n 2 --backend mpi -m this", 1, 'pip install "mpi4py>='),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(commands, line, status, words, tmp_path):
    assert_refused(execute(commands / "shardwise", *line.split(), cwd=tmp_path, PYTHONPATH=""), words, status)


def test_a_reader_names_all_the_packages_of_its_extra(commands, tmp_path):
    script = """
import shardwise as sw
for name in ("ImageFiles", "TFRecords", "VideoClips"):
    try:
        getattr(sw.data, name)
    except sw.UsageError as error:
        print(str(error).partition("pip install ")[2])
open("a.jsonl", "w").close()
try:
    sw.data.PackedText("a.jsonl", str.encode, 8)
except sw.UsageError as error:
    print(str(error).partition("pip install ")[2])
"""
    lines = succeed(commands / "python", "-c", script, cwd=tmp_path).splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert list(map(shlex.split, lines)) == [
        extras[extra] for extra in ("images", "tfrecord", "video", "arrow")
    ]
