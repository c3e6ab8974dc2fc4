import os
import pickle
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise as sw
from shardwise.data import files, progress
from tests.comm.test_launchers import free_port
from tests.data.helpers import on_ranks


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def corpus(tmp_path, cache):
    (folder := tmp_path / "corpus").mkdir()
    (folder / "a.txt").write_text("ab")
    (folder / "b.txt").write_text("ba")
    return folder


def tokens(*arguments, **options):
    return torch.cat(list(sw.data.TextBlocks(*arguments, 1, **options))).tolist()


@pytest.mark.slow
def test_one_rank_tokenizes_for_longer_than_the_timeout(corpus, monkeypatch):
    """The second rank waits for its cache, and the third, which has another, waits in a collective."""
    monkeypatch.setattr(files, "_SECONDS_TO_NOTICE", 0.1)
    calls = []

    def slow(text):
        calls.append(text)
        time.sleep(0.9)
        return text.encode()

    def rank(comm):
        dataset = sw.data.PackedText(corpus, slow if comm.rank < 2 else str.encode, 4, cache_key="slow")
        return comm.exchange(dataset[0]["input_ids"].tolist())

    assert sw.spawn(rank, 3, "threads", timeout=1) == [[list(b"abba")] * 3] * 3
    assert calls == ["ab", "ba"]


HOST = """
import os, pathlib, sys, time
import shardwise as sw
from shardwise.comm.connect import connect
from shardwise.data import PackedText

corpus, slow_rank, rank = pathlib.Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]
(corpus / f".ready-{rank}").touch()
while len(list(corpus.glob(".ready-*"))) < 2:
    time.sleep(0.05)

def tokenizer(text):
    time.sleep(4 * (rank == slow_rank))
    return text.encode()

PackedText(corpus, tokenizer, 4, cache_key="before joining")
with connect("gloo", timeout=4) as comm:
    PackedText(corpus, tokenizer, 4, cache_key="after joining")
    print(comm.exchange(rank), flush=True)
    time.sleep(16 * (rank == slow_rank))
    comm.barrier()
"""


@pytest.mark.full
@pytest.mark.parametrize("slow_rank", "01")
def test_hosts_with_their_own_caches_wait_for_each_other_only_while_they_tokenize(corpus, cache, slow_rank):
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def host(rank):
        own = job | {"RANK": rank, "SHARDWISE_CACHE": str(cache / rank)}
        line = [sys.executable, "-c", HOST, corpus, slow_rank]
        return subprocess.run(line, env=own, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        for ended in pool.map(host, "01"):
            assert ended.stdout == "['0', '1']\n", ended.stderr
            assert re.search("RankTimeout: .* in barrier", ended.stderr)


def test_changed_files_and_arguments_are_tokenized_again(corpus, cache):
    before = sw.data.PackedText(corpus, str.encode, 4)
    made = {path: path.stat().st_mtime_ns for path in cache.glob("*.*")}
    assert len(made) == 2
    assert all(path.stat().st_mode & 0o077 == 0 for path in made)
    assert tokens(corpus, str.encode) == list(b"abba")
    assert {path: path.stat().st_mtime_ns for path in cache.glob("*.*")} == made

    status = (corpus / "b.txt").stat()
    while (corpus / "b.txt").stat().st_ctime_ns == status.st_ctime_ns:
        (corpus / "b.txt").write_text("c ")
        os.utime(corpus / "b.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sw.data.PackedText(corpus, str.encode, 4)[0]["input_ids"].tolist() == list(b"abc ")
    assert not any(path.exists() for path in made)
    assert before[0]["input_ids"].tolist() == list(b"abba")

    assert tokens(corpus, str.encode, separator=0) == list(b"ab\0c \0")
    assert tokens(corpus, str.encode, tidy=True) == list(b"ab\nc\n")
    assert tokens(corpus, str.encode, encoding="utf-16-le") == list(b"abc ".decode("utf-16-le").encode())
    assert len(sw.data.PackedText(corpus, str.encode, 2)) == 2
    (corpus / "c.txt").write_text("d")
    assert tokens(corpus, str.encode) == list(b"abc d")


def test_a_changed_tokenizer_is_never_served_stale(corpus, cache):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    assert tokens(corpus, tokenizer) == tokens(corpus, tokenizer) == [0, 1, 1, 0]
    assert len(list(cache.glob("*.*"))) == 1
    tokenizer.add_tokens(["ba"])
    assert tokens(corpus, tokenizer) == [0, 1, 2]

    def own(text):
        return [int((corpus.parent / "vocabulary").read_text())]

    for token in (5, 6):
        (corpus.parent / "vocabulary").write_text(str(token))
        assert tokens(corpus, own) == tokens(corpus, own, cache_key=f"v{token}") == [token] * 2


def test_a_file_that_changes_meanwhile_is_not_cached(corpus, cache, monkeypatch):
    monkeypatch.setattr("shardwise.data.corpus._BATCH", 1)

    def appending(text):
        (corpus / "b.txt").write_text("longer")
        return text.encode()

    with pytest.raises(sw.DataError, match=r"b\.txt has changed"):
        tokens(corpus, appending, cache_key="v1")
    assert not list(cache.glob("*.*"))


WRITER = """
import sys, time
from shardwise.data import TextBlocks, corpus

def stalling(text):
    if text == "ba":
        print("half written", flush=True)
        time.sleep(200)
    return [9] * 100_000

corpus._BATCH = 1
TextBlocks(sys.argv[1], stalling, 1, cache_key="v1")
"""


@pytest.mark.slow
def test_a_waiting_rank_takes_over_from_a_killed_writer(corpus, cache, monkeypatch, capfd):
    monkeypatch.setattr(files, "_SECONDS_TO_NOTICE", 0.05)
    with subprocess.Popen([sys.executable, "-c", WRITER, corpus], stdout=subprocess.PIPE) as writer:

        def rank(comm):
            if comm.rank == 0:
                return tokens(corpus, lambda text: text.encode(), cache_key="v1")
            deadline = time.monotonic() + 30
            while "Waiting for another process" not in capfd.readouterr().err and time.monotonic() < deadline:
                time.sleep(0.05)
            writer.send_signal(signal.SIGKILL)
            return time.monotonic() < deadline

        try:
            assert writer.stdout.readline()
            assert [path.stat().st_size for path in cache.glob("*.draft")] == [400_000]
            assert on_ranks(2, rank) == [list(b"abba"), True]
        finally:
            writer.kill()
    assert not list(cache.glob("*.draft"))


def test_a_dataset_pickles_without_its_tokens(corpus):
    (corpus / "c.txt").write_text("c" * 100_000)
    dataset = sw.data.PackedText(corpus, str.encode, 8)
    assert len(data := pickle.dumps(dataset)) < 5000
    assert pickle.loads(data)[-1]["labels"].equal(dataset[-1]["labels"])


def test_a_damaged_or_unwritable_cache_is_explained(corpus, cache, monkeypatch):
    tokens(corpus, str.encode)
    (entry,) = cache.glob("*.*")
    whole = entry.read_bytes()
    for size in range(0, len(whole), 4):
        entry.write_bytes(whole[:size])
        with pytest.raises(sw.DataError, match=f"Delete .*{entry.name}"):
            tokens(corpus, str.encode)
    monkeypatch.setenv("SHARDWISE_CACHE", str(corpus / "a.txt"))
    with pytest.warns(sw.ShardwiseWarning, match="Set SHARDWISE_CACHE"):
        assert tokens(corpus, str.encode) == list(b"abba")


@pytest.mark.parametrize(("terminal", "shown"), [("0", "Tokenizing: 50% of 4 bytes\n"), ("1", "4/4 bytes")])
def test_progress_is_shown_unless_the_tokens_are_cached(corpus, monkeypatch, capsys, terminal, shown):
    monkeypatch.setattr(progress, "_SECONDS_A_LINE", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    tokens(corpus, str.encode)
    assert shown in capsys.readouterr().err
    tokens(corpus, str.encode)
    assert capsys.readouterr() == ("", "")
