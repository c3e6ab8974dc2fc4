"""Checkpoints, exports and `weights=` on a server that speaks S3."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import shardwise as sw
from shardwise._utils import stores
from shardwise.checkpoint import folder as folders
from shardwise.checkpoint import lease
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.safetensors import BLOCK, read_header, write_tensors
from shardwise.checkpoint.tensors import TensorMeta
from tests.checkpoint.legs import assert_same, on_threads, snapshot, trained
from tests.checkpoint.s3 import refusal, serving
from tests.checkpoint.test_export import command
from tests.checkpoint.test_files import FORMAT_1
from tests.checkpoint.test_shared_folders import job, start

pytestmark = pytest.mark.slow

BROKEN = refusal("400 Bad Request", "Broken")
"""No client retries it, so it stands for a request whose retries have run out."""
DENIED = refusal("403 Forbidden", "AccessDenied")


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stores, "PART", BLOCK)
    sleep = asyncio.sleep  # The clients pause for up to seconds before they retry.
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, *result: sleep(min(seconds, 0.01), *result))
    server.reset()
    return server


def names_in(s3, folder):
    return sorted({key.split("/")[1] for key in s3.objects() if key.startswith(f"{folder}/")})


def filled(value):
    model = nn.Linear(2, 3)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def export(value, url, **options):
    with sw.distribute(filled(value)) as run:
        run.export(url, **options)


def value_in(s3, folder):
    return load(s3.files.cat_file(f"{s3.bucket}/{folder}/model.safetensors"))["bias"][0].item()


# --- Checkpoints ---


def test_a_run_resumes_on_other_ranks_and_prunes_only_its_own(s3, tmp_path):
    url = f"{s3.url}/ckpt"
    s3.files.call_s3("put_object", Bucket=s3.bucket, Key="ckpt/")  # A folder, as a web console makes it.
    job(url, "other", 1, width=4)
    s3.files.pipe_file(f"{s3.bucket}/ckpt/notes.txt", b"mine")

    def first(_):
        with trained() as (run, model, optimizer):
            run.save(url, keep=1)
            run.save(url, {"step": 1}, keep=1, background=True)
            return snapshot(run, model, optimizer)

    with pytest.warns(sw.ShardwiseWarning, match="another run"):
        expected = on_threads(2, first)[0]
    with trained(steps=0, seed=1) as (run, model, optimizer):
        assert run.load(f"{s3.url}/new", missing_ok=True) is None
        assert run.load(f"{url}/") == {"step": 1}
        assert_same(snapshot(run, model, optimizer), expected)

    assert set(names_in(s3, "ckpt")) - {""} == {"notes.txt", "save-000001", "save-000003"}
    assert not os.listdir(tmp_path)


def test_a_checkpoint_of_format_1_opens_from_a_store(s3):
    s3.files.put(str(FORMAT_1), f"{s3.bucket}/old", recursive=True)

    local, remote = open_newest(FORMAT_1), open_newest(folders.as_path(f"{s3.url}/old"))

    assert remote.values == local.values
    assert_same(*({name: each.read(name) for name in local.metas} for each in (remote, local)))


def test_requests_that_fail_are_retried(s3):
    """Each kind fails once. Those that change something do so, and lose only their answer."""
    failed, values = set(), torch.rand(BLOCK // 4 + 1000)

    def once(request, serve):
        kind = request.method, "Id=" in request.query, bool(request.range), request.key.endswith(".json")
        if kind in failed or (request.method == "POST" and not kind[1]):
            return None
        failed.add(kind)
        status, headers, body = serve()
        if request.range:
            return status, [*headers, ("Connection", "close")], body[: len(body) // 2]
        return refusal("503 Slow Down", "SlowDown")

    s3.fault = once
    with start() as run, warnings.catch_warnings():
        warnings.simplefilter("error", sw.ShardwiseWarning)
        run.save(f"{s3.url}/ckpt", {"values": values})
        assert_same(run.load(f"{s3.url}/ckpt"), {"values": values})

    assert {kind[0] for kind in failed} == {"HEAD", "GET", "PUT", "POST", "DELETE"}
    assert (names_in(s3, "ckpt"), s3.uploads()) == (["save-000001"], [])


def test_an_upload_that_fails_for_good_leaves_nothing(s3):
    url = f"{s3.url}/ckpt"
    job(url, "a", 1)
    before = s3.objects()
    s3.fault = lambda request, _: "partNumber=2" in request.query and BROKEN

    with start() as run, pytest.raises(sw.CheckpointError, match=f"Cannot save to {url}.*are intact"):
        run.save(url, {"values": torch.zeros(BLOCK // 4)}, keep=1)

    assert (s3.objects(), s3.uploads()) == (before, [])


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("HEAD", "2/manifest.json"),
        ("GET", "2/rank-00000.safetensors"),
        pytest.param("HEAD", "ckpt", marks=pytest.mark.full),
        pytest.param("HEAD", "save-000002", marks=pytest.mark.full),
        pytest.param("HEAD", "2/rank-00000.safetensors", marks=pytest.mark.full),
        pytest.param("GET", "2/manifest.json", marks=pytest.mark.full),
    ],
)
def test_a_failed_request_is_taken_neither_for_damage_nor_for_an_empty_folder(s3, method, key):
    job(f"{s3.url}/ckpt", "a", 2)
    s3.fault = lambda request, _: request.method == method and request.key.endswith(key) and BROKEN

    with start() as run, pytest.raises(sw.CheckpointError, match="Cannot read s3://"):
        run.load(f"{s3.url}/ckpt", missing_ok=True)


@pytest.mark.full
@pytest.mark.parametrize("change", [lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_checkpoint_is_skipped(s3, change):
    job(f"{s3.url}/ckpt", "a", 2)
    file = f"{s3.bucket}/ckpt/save-000002/rank-00000.safetensors"
    s3.files.pipe_file(file, change(s3.files.cat_file(file)))

    with pytest.warns(sw.ShardwiseWarning, match="save-000002 is damaged"):
        assert job(None, "", 0, load=f"{s3.url}/ckpt") == "a1"


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*another run")
def test_jobs_that_save_at_once_take_different_numbers(s3):
    url = f"{s3.url}/ckpt"

    def claim(_):
        draft = folders.Draft.begin(folders.as_path(url))
        return draft.path.name

    assert len(set(on_threads(3, claim))) == 3


RANKS = """
import os, sys, torch, shardwise as sw
from shardwise._utils import stores

stores.PART = 16 << 20
run = sw.distribute(torch.nn.Linear(2, 3), timeout=60)
open(f"pid-{run.rank}", "w").write(str(os.getpid()))
run.save(sys.argv[1], {"of": "whole"})
run.save(sys.argv[1], {"of": "cut", "own": torch.full([run.rank * (5 << 20)], 1.0)}, keep=1)
"""


def test_a_rank_that_is_killed_in_an_upload_costs_only_that_save(s3, tmp_path):
    def kill(request, _):
        if "partNumber=2" in request.query:
            os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGKILL)

    s3.fault, url = kill, f"{s3.url}/ckpt"
    (tmp_path / "ranks.py").write_text(RANKS)
    line = [sys.executable, "-m", "shardwise", "run", "-n", "2", "--backend", "gloo", "ranks.py", url]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=180)
    assert s3.uploads() == ["ckpt/save-000002/rank-00001.safetensors"], ended.stderr

    with warnings.catch_warnings():
        warnings.simplefilter("error", sw.ShardwiseWarning)
        with sw.distribute(nn.Linear(2, 3)) as run:
            assert run.load(url) == {"of": "whole"}
            run.save(url, keep=1)
    assert (names_in(s3, "ckpt"), s3.uploads()) == (["save-000003"], [])


@pytest.mark.full
def test_a_script_that_just_ends_keeps_its_background_save(s3):
    """A name is looked up in a thread pool, and Python shuts those down first."""
    script = """if True:
        import sys, fsspec.config, torch, shardwise as sw
        options = {"connector_args": {"use_dns_cache": False}}
        fsspec.config.conf["s3"] = {"endpoint_url": sys.argv[2], "config_kwargs": options}
        run = sw.distribute(torch.nn.Linear(2, 3))
        run.save(sys.argv[1])
        run.save(sys.argv[1], keep=1, background=True)
    """
    line = [sys.executable, "-c", script, f"{s3.url}/ckpt", f"http://localhost:{s3.http.port}"]
    subprocess.run(line, check=True, timeout=120)

    assert open_newest(folders.as_path(f"{s3.url}/ckpt")).path.name == "save-000002"
    assert names_in(s3, "ckpt") == ["save-000002"]


@pytest.mark.full
def test_the_remains_of_another_host_go_once_they_are_idle(s3, monkeypatch):
    marker = f".saving-000001.{'0' * 16}-{'f' * 16}-1"
    s3.files.pipe({f"{s3.bucket}/ckpt/{key}": b"" for key in (marker, "save-000001/rank-00000.safetensors")})

    with start() as run:
        run.save(f"{s3.url}/ckpt")
        assert names_in(s3, "ckpt") == [marker, "save-000001", "save-000002"]
        monkeypatch.setattr(folders, "_STALE_SECONDS", -1)
        run.save(f"{s3.url}/ckpt")
        assert names_in(s3, "ckpt") == ["save-000002", "save-000003"]


# --- Exports and weights= ---


def test_each_rank_reads_only_its_rows_of_weights(s3):
    values = {"weight": torch.rand(64, 256)}
    s3.files.pipe_file(f"{s3.bucket}/model/model.safetensors", data := save(values))

    def script(_):
        model = nn.Linear(256, 64, bias=False, device="meta")
        with sw.distribute(model, strategy="zero3", weights=f"{s3.url}/model") as run:
            return run.full_state_dict()

    assert_same(on_threads(2, script)[0], values)
    first, half = len(data) - 64 * 1024, 32 * 1024
    ranges = [tuple(map(int, each.range[6:].split("-"))) for each in s3.log if each.range]
    assert sorted(each for each in ranges if each[1] >= first) == [
        (first, first + half - 1),
        (first + half, len(data) - 1),
    ]


def test_a_server_that_ignores_ranges_is_explained(s3):
    content = save(filled(1).state_dict())
    s3.files.pipe_file(f"{s3.bucket}/model.safetensors", content)
    s3.fault = lambda request, _: request.range and ("200 OK", [], content)
    with pytest.raises(sw.CheckpointError, match="cannot send a part of a file"):
        sw.distribute(filled(0), weights=f"{s3.url}/model.safetensors")


@pytest.mark.full
def test_a_file_is_streamed_both_ways(s3):
    values, path = torch.rand(BLOCK // 2), folders.as_path(f"{s3.url}/x.safetensors")
    write_tensors(path, {"x": TensorMeta.of(values)}, [values])
    stored = read_header(path).tensors["x"]

    assert_same(stored.read(), values)
    assert sum("partNumber" in each.query for each in s3.log) == 3
    spans = [each.range[6:].split("-") for each in s3.log if each.range]
    assert max(int(last) - int(first) for first, last in spans) == BLOCK - 1
    write_tensors(path, {"x": TensorMeta.of(values[:4])}, [values[:4]])
    with pytest.raises(sw.CheckpointError, match="changed while it was being loaded"):
        stored.read((slice(2),))


def test_the_command_writes_the_same_files_as_on_a_disk(s3, tmp_path):
    with sw.distribute(filled(1)) as run:
        run.save(f"{s3.url}/ckpt")
    export(2, f"{s3.url}/model")

    for target in ("model", f"{s3.url}/model"):
        result = command(f"{s3.url}/ckpt", target, "--max-shard-size", "24")
        assert result.exit_code == 0, result.output

    local = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    assert {name: s3.files.cat_file(f"{s3.bucket}/model/{name}") for name in names_in(s3, "model")} == local
    assert len(local) == 3
    with sw.distribute(filled(0), weights=f"{s3.url}/model") as run:
        assert_same(run.full_state_dict(), filled(1).state_dict())


def test_an_export_spares_a_users_model(s3):
    s3.files.pipe_file(f"{s3.bucket}/model/model.safetensors", save(filled(1).state_dict()))

    with pytest.raises(sw.CheckpointError, match=f"no export wrote.* is in {s3.url}/model-new instead"):
        on_threads(2, lambda _: export(2, f"{s3.url}/model"))
    assert (value_in(s3, "model"), value_in(s3, "model-new")) == (1, 2)

    s3.fault = lambda request, _: request.key == "model/model.safetensors" and BROKEN
    with pytest.raises(sw.CheckpointError, match="Cannot export"):
        export(3, f"{s3.url}/model")
    s3.fault = None
    assert value_in(s3, "model") == 1

    export(4, f"{s3.url}/model", overwrite=True)
    assert (value_in(s3, "model"), names_in(s3, "model")) == (4, ["model.safetensors"])


@pytest.mark.full
def test_the_weights_that_a_run_started_from_stay_after_it_resumes(s3):
    export(1, f"{s3.url}/model")
    with sw.distribute(filled(0), weights=f"{s3.url}/model") as run:
        run.save("ckpt")

    result = command("ckpt", f"s3a://{s3.bucket}/model/")

    assert "the weights that this run started from" in result.output


@pytest.mark.full
@pytest.mark.parametrize("where", ["denied", "no bucket", "top of a bucket"])
def test_an_export_that_the_store_cannot_take_goes_to_the_working_directory(s3, tmp_path, where):
    s3.files.pipe_file(f"{s3.bucket}/model.safetensors", b"mine")
    s3.fault = lambda request, _: where == "denied" and request.method == "PUT" and DENIED
    url = {"denied": f"{s3.url}/model", "no bucket": "s3://absent/model", "top of a bucket": s3.url}[where]

    with pytest.raises(sw.CheckpointError, match=f"The export is in {tmp_path}/model-new instead"):
        export(1, url)

    assert s3.objects() == ["model.safetensors"]
    assert not s3.files.exists("absent")


@pytest.mark.full
def test_an_export_waits_for_another_and_clears_what_a_crash_left(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3)
    other = lease.Lease(folders.as_path(f"{s3.url}/model/.exporting.lock"))
    other.acquire(1)
    s3.files.pipe_file(f"{s3.bucket}/model/.exporting-{'0' * 16}/model.safetensors", b"half")
    seen = []

    def crash():
        seen.extend(s3.objects())
        other._released.set()

    threading.Timer(5, crash).start()
    export(1, f"{s3.url}/model")

    assert f"model/.exporting-{'0' * 16}/model.safetensors" in seen
    assert s3.objects() == ["model/model.safetensors"]


# --- Mistakes ---


def test_mistakes_in_a_url_are_explained_without_its_secrets(s3):
    mistakes = {
        f"s3://key:hun/ter2@{s3.bucket}/ckpt": "has a login",
        f"{s3.url}/ckpt?token=ter2": "or a query",
        f"simplecache::{s3.url}": "Chained",
        Path(f"{s3.url}/ckpt"): "what pathlib makes of a URL",
        os.path.abspath(f"{s3.url}/ckpt"): "as do abspath",
        f" {s3.url}/ckpt": "stray blank",
        f"S3://{s3.bucket}/ckpt?token=ter2": "The s3:// URL has a login",
        "s3:///ckpt": "names no bucket",
        "s3://absent/ckpt": "bucket does not exist",
    }
    with start() as run:
        for url, words in mistakes.items():
            calls = [lambda url: run.load(url, missing_ok=True), run.save]
            for call in (*calls, lambda url: sw.distribute(filled(0), weights=url)):
                with pytest.raises(sw.ShardwiseError, match=words) as caught:
                    call(url)
                assert "ter2" not in str(caught.value)

    assert not s3.files.exists("absent")


def test_a_missing_store_gives_its_install_line(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)

    with start() as run, pytest.raises(sw.UsageError, match=r'Run: pip install "s3fs>='):
        run.save(f"{s3.url}/ckpt")


def test_a_file_url_is_a_local_folder(tmp_path):
    job(f"file://{tmp_path}", "a", 1)

    assert os.listdir(tmp_path) == ["save-000001"]
