import ast
import gzip
import os
import pickle
import re
import resource
import struct
import subprocess
import sys
import zlib
from unittest import mock

import google_crc32c
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.data.rows import take_rows
from shardwise.data.tfrecord_example import collate, parse, parse_batch
from tests.data.helpers import batches, seeded, shared


# A writer that shares no code with the reader.
def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values, packed=True):
    if values is None:
        return b""
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if values and isinstance(values[0], float):
        kind, tag, items = 2, b"\x0d", [struct.pack("<f", value) for value in values]
    else:
        kind, tag, items = 3, b"\x08", list(map(varint, values))
    return field(kind, field(1, b"".join(items)) if packed else b"".join(tag + item for item in items))


def example(features, lists=None, packed=True):
    def table(entries):
        return b"".join(
            field(1, field(1, name.encode()) + field(2, value)) for name, value in entries.items()
        )

    context = table({name: feature(values, packed) for name, values in features.items()})
    steps = {
        name: b"".join(field(1, feature(step, packed)) for step in each)
        for name, each in (lists or {}).items()
    }
    return field(1, context) + (field(2, table(steps)) if lists else b"")


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(*payloads):
    return b"".join(checked(struct.pack("<Q", len(payload))) + checked(payload) for payload in payloads)


def numbered(numbers):
    return framed(*(example({"n": [n]}) for n in numbers))


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return (
        list(map(plain, value))
        if isinstance(value, list)
        else value.tolist()
        if torch.is_tensor(value)
        else value
    )


def records(folder, data, **options):
    (folder / "a.tfrecord").write_bytes(data)
    return sw.data.TFRecords(folder / "a.tfrecord", **options)


def test_public_files():
    folder = shared("public-files/tfrecord")
    notes = (folder.parent / "SOURCES.md").read_text()
    for file in folder.iterdir():
        count, first = re.search(
            rf"## tfrecord/{file.name}.*?Measured: (\d+) .*?: ([{{\[].*?)(?:;|\n)", notes, re.S
        ).groups()
        found = plain(list(sw.data.TFRecords(file, raw="morris" in file.name)))
        assert len(found) == int(count)
        if "morris" in file.name:
            assert found == ast.literal_eval(first)
        else:
            assert {
                name: value for name, value in found[0].items() if "_seq" not in name
            } == ast.literal_eval(first)
    for number, record in enumerate(map(plain, sw.data.TFRecords(folder / "sequence_example.tfrecord"))):
        assert record["x_float"] == list(range(10 * number, 10 * number + 10))
        assert all(
            record[f"{name}_seq"] == [record[name]] * (2 * number + 3)
            for name in ("x_float", "x_int", "x_byte")
        )
    for index in range(5):
        with pytest.raises(sw.DataError, match="raw=True"):
            sw.data.TFRecords(folder / "morris*")[index]


VALUES = st.none() | st.one_of(
    st.lists(each, max_size=5)
    for each in (
        st.integers(-(2**63), 2**63 - 1),
        st.floats(width=32, allow_nan=False),
        st.binary(max_size=5),
    )
)
RECORDS = st.tuples(
    st.dictionaries(st.text("aé/", max_size=2), VALUES, max_size=3),
    st.dictionaries(st.sampled_from("xy"), st.lists(VALUES, max_size=3)),
)


@seeded
@given(st.lists(RECORDS, max_size=4), st.booleans(), st.sampled_from([bytes, gzip.compress, zlib.compress]))
def test_what_is_written_reads_back(tmp_path_factory, written, packed, pack):
    data = pack(framed(*(example(*record, packed) for record in written)))
    assert plain(list(records(tmp_path_factory.mktemp("records"), data))) == [a | b for a, b in written]


@seeded
@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3), min_size=1), st.booleans()
)
def test_a_batch_holds_what_its_records_hold(tmp_path_factory, rows, packed):
    written = [{"n": row, "x": [row[0] % 8 / 4], "name": [b"%d" % row[0]]} for row in rows]
    dataset = records(
        tmp_path_factory.mktemp("records"), framed(*(example(each, None, packed) for each in written))
    )
    (batch,) = batches(dataset, len(rows))
    assert plain(batch) == {name: [each[name] for each in written] for name in written[0]}
    assert (batch["n"].dtype, batch["x"].dtype) == (torch.int64, torch.float32)
    assert take_rows(batch, range(1))["name"] == [written[0]["name"]]


@seeded
@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=1, max_size=3), st.data())
def test_parsing_together_agrees_with_parsing_one_by_one(written, data):
    def outcome(parse):
        try:
            return plain(parse())
        except sw.UsageError as error:
            return str(error)

    written += [dict(reversed(each.items())) for each in written]
    payloads = [example(each, None, data.draw(st.integers(0, 9))) for each in written]
    together = outcome(lambda: parse_batch(payloads, None, {}))
    assert (together is None) == any(not each or each.keys() != written[0].keys() for each in written)
    assert together in (None, outcome(lambda: collate([parse(payload, None, {}) for payload in payloads])))


@seeded
@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_any_altered_byte_or_cut_is_found(tmp_path_factory, at, change, cuts):
    data, size = bytearray(numbered(range(3))), len(numbered([0]))
    at %= len(data)
    data[at] ^= change
    with pytest.raises(sw.DataError, match=rf"a\.tfrecord, record {at // size}: "):
        list(
            records(tmp_path_factory.mktemp("records"), data[: at if at % size else at + 1] if cuts else data)
        )


@seeded
@given(st.integers(0, 60), st.binary(max_size=3))
def test_any_payload_parses_or_is_refused(tmp_path_factory, at, patch):
    payload = example({"n": [1, 300], "x": [0.5], "s": [b"ab"]}, {"l": [[1], [2]]})
    dataset = records(tmp_path_factory.mktemp("records"), framed(payload[:at] + patch + payload[at + 1 :]))
    try:
        assert isinstance(dataset[0], dict)
    except sw.DataError as error:
        assert "record 0" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: numbered([0]) + checked(struct.pack("<Q", 2**62)), "record 1: it claims .* limit is 1 GiB"),
        (lambda: numbered([0]) + checked(struct.pack("<Q", 2**29)), "record 1: the file ends"),
        (lambda: b"name,label\na.jpg,0\n", "no TFRecord file"),
        (lambda: gzip.compress(bytes(1 << 20)) * 1000, "no TFRecord file"),
        (lambda: gzip.compress(framed(bytes(1 << 25))) * 3, "decompression bomb"),
        (lambda: gzip.compress(checked(struct.pack("<Q", 2**29))), "decompression bomb"),
        (lambda: gzip.compress(numbered(range(99)))[:-40], "the file ends"),
        (lambda: gzip.compress(numbered(range(99)))[:-8] + bytes(8), "gzip data is damaged"),
        (lambda: zlib.compress(framed(bytes(1 << 25))) * 3, "decompression bomb"),
        (lambda: zlib.compress(numbered(range(99)))[:-40], "the file ends"),
        (lambda: zlib.compress(numbered(range(99)))[:-2], "the file ends"),
        (lambda: zlib.compress(numbered(range(99)))[:-4] + bytes(4), "zlib data is damaged"),
    ],
)
def test_bad_files_are_refused_when_opened(tmp_path, data, message):
    with pytest.raises(sw.DataError, match=message):
        records(tmp_path, data())


def test_zlib_files(tmp_path):
    payloads = [np.random.default_rng(0).bytes(200_000), bytes(300_000), b""]
    for level, window in [(0, 15), (1, 9), (9, 15)]:
        data = zlib.compress(framed(*payloads), level, window)
        assert list(records(tmp_path, data + data, raw=True)) == payloads * 2
    alike = bytes(0x9C78)  # The length with which its file begins is also zlib's header.
    assert list(records(tmp_path, framed(alike), raw=True)) == [alike]


def test_dalis_indexes_are_used_and_checked(tmp_path):
    data, size = numbered(range(3)), len(numbered([0]))
    lines = [f"{size * number} {size}\r\n" for number in range(3)]
    (tmp_path / "elsewhere").write_text("".join(lines))
    assert records(tmp_path, data, index=tmp_path / "elsewhere")[2]["n"] == 2
    for stale, message in [
        (lines[:2], "covers .* stale"),
        (lines[::2], "line 2: .* stale"),
        ([*lines, f"{3 * size} {size}"], "line 4: .* stale"),
        ([f"0 {10**17}"], "line 1: .* stale"),
        (["\0" * 100], "line 1 has a NUL. Write the index again"),
        (["0 -5"], "line 1: .* not `offset size`"),
        ([f"0 {size + 1}\n{size + 1} {size - 1}\n", lines[2]], "record 0: .* stale"),
    ]:
        (tmp_path / "a.idx").write_text("".join(stale))
        with pytest.raises(sw.DataError, match=message):
            list(records(tmp_path, data))


def test_the_index_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(cache := tmp_path / "cache"))
    before = records(tmp_path, numbered(range(3)))
    (entry,) = cache.glob("*-index.*")
    assert entry.stat().st_mode & 0o077 == 0
    made = entry.stat().st_mtime_ns
    assert (len(sw.data.TFRecords(tmp_path / "a.tfrecord")), entry.stat().st_mtime_ns) == (3, made)
    assert len(records(tmp_path, numbered([1000] * 5))) == 5
    assert not entry.exists()
    with pytest.raises(sw.DataError, match="stale"):
        before[1]
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "a.tfrecord"))
    with pytest.raises(sw.DataError, match="Set SHARDWISE_CACHE"):
        records(tmp_path, numbered([0]))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_only_the_first_rank_opens_the_files_and_indexes(tmp_path, monkeypatch, pack):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "data").mkdir()
    for number in range(20):
        (folder / f"{number:02}.tfrecord").write_bytes(pack(numbered([number])))
        if number % 2:
            (folder / f"{number:02}.idx").write_text(f"0 {len(numbered([number]))}")
    sw.data.TFRecords(folder)

    with mock.patch("builtins.open", wraps=open) as opening:
        dataset = sw.data.TFRecords(folder)

    assert [os.path.dirname(call.args[0]) for call in opening.mock_calls] == [str(tmp_path / "cache")]
    assert plain(list(dataset)) == [{"n": [number]} for number in range(20)]
    (folder / "08.tfrecord").write_bytes(pack(numbered([1, 2])))
    assert len(sw.data.TFRecords(folder)) == 21
    (folder / "09.idx").write_text("0 99")
    with pytest.raises(sw.DataError, match="stale"):
        sw.data.TFRecords(folder)


RANK = """
import os, sys
from shardwise.data import TFRecords

events = []
sys.addaudithook(lambda event, args: event in ("open", "os.rename") and events.append((event, str(args[0]))))
dataset = TFRecords(sys.argv[1])
print([dataset[int(index)]["n"].item() for index in sys.argv[2:]])
print([(event, path) for event, path in events if path.startswith(os.path.dirname(sys.argv[1]))])
"""


def file_events(count, folder, indices):
    """For each of `count` processes that read `indices`, its opens and renames of data and cache files."""
    command = [sys.executable, "-c", RANK, folder, *map(str, indices)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    outputs = [list(map(ast.literal_eval, rank.communicate()[0].splitlines())) for rank in ranks]
    assert [read for read, _ in outputs] == [indices] * count
    return [events for _, events in outputs]


def inflations(ranks):
    return sum(event == "os.rename" and "-content-" in path for events in ranks for event, path in events)


def delete_copies(cache):
    for copy in cache.glob("*-content.*"):
        copy.unlink()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.full
def test_ranks_inflate_a_file_once_to_count_it_and_again_only_to_read_it(tmp_path, cache):
    (folder := tmp_path / "data").mkdir()
    for number in range(20):
        (folder / f"{number:02}.tfrecord").write_bytes(gzip.compress(numbered([number])))
    cold = file_events(2, folder, [3])
    assert inflations(cold) == 20
    assert sorted(len({path for _, path in events if path.endswith(".tfrecord")}) for events in cold) == [
        0,
        20,
    ]

    delete_copies(cache)
    assert list(map(len, file_events(1, folder, []))) == [1]
    assert inflations(file_events(2, folder, [3, 7, 3])) == 2


def test_a_deleted_copy_is_made_again_unless_its_file_has_changed(tmp_path, cache):
    first, second = records(tmp_path, gzip.compress(numbered([1]))), sw.data.TFRecords(tmp_path / "a.*")
    delete_copies(cache)
    assert plain(list(batches(first, 1))) == [{"n": [[1]]}]
    delete_copies(cache)
    (tmp_path / "a.tfrecord").write_bytes(gzip.compress(numbered([2, 3])))
    with pytest.raises(sw.DataError, match=r"a\.tfrecord has changed"):
        second[0]


def test_lack_of_room_names_the_remedy_and_is_not_skipped(tmp_path, cache):
    dataset = records(tmp_path, gzip.compress(framed(bytes(1 << 25))), raw=True)
    delete_copies(cache)
    (tmp_path / "b.tfrecord").write_bytes((tmp_path / "a.tfrecord").read_bytes())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        with pytest.raises(sw.DataError, match=r"b\.tfrecord .* Set SHARDWISE_CACHE .* has room"):
            sw.data.TFRecords(tmp_path / "b.tfrecord")
        with pytest.raises(sw.UsageError, match=r"a\.tfrecord .* Set SHARDWISE_CACHE .* has room"):
            list(batches(dataset, 1, on_error="skip"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [*cache.glob("*-content.*"), *cache.glob("*.draft")]


def test_a_damaged_table_is_reported(tmp_path, cache):
    records(tmp_path, numbered([0]))
    (entry,) = cache.glob("*-offsets*.*")
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole.replace(struct.pack("<q", len(numbered([0]))), bytes(8))):
        entry.write_bytes(damaged)
        with pytest.raises(sw.DataError, match=re.escape(f"Delete {entry}")):
            sw.data.TFRecords(tmp_path / "a.tfrecord")
    entry.unlink()
    assert len(sw.data.TFRecords(tmp_path / "a.tfrecord")) == 1


def test_files_with_indexes_need_no_cache(tmp_path, monkeypatch):
    (tmp_path / "a.idx").write_text(f"0 {len(numbered([0]))}")
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "a.idx"))
    assert plain(list(records(tmp_path, numbered([0])))) == [{"n": [0]}]


def test_the_copy_of_a_private_file_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.tfrecord").touch(0o600)
    records(tmp_path, gzip.compress(numbered([0])))
    (copy,) = (tmp_path / "cache").glob("*-content.*")
    assert copy.stat().st_mode & 0o777 == 0o600


def test_hosts_that_share_a_cache_keep_each_others_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    datasets = []
    for host in (1, 2):  # Each has its own copy of the file, at the same path.
        monkeypatch.setattr("socket.gethostname", lambda host=host: f"node{host}")
        datasets.append(records(tmp_path, gzip.compress(numbered(range(host)))))
    assert [plain(list(dataset)) for dataset in datasets] == [[{"n": [0]}], [{"n": [0]}, {"n": [1]}]]


def test_a_default_does_not_bring_back_a_feature_that_was_left_out(tmp_path):
    dataset = records(tmp_path, framed(example({"a": [1], "b": [2]})), features="a", defaults={"b": 0})
    assert plain(dataset[0]) == {"a": [1]}


@pytest.mark.parametrize("form", ["{};{}\n;\n", '"{}","{}"\r\n', "{}\t{}\n"])
def test_an_index_from_a_spreadsheet(tmp_path, form):
    size = len(numbered([0]))
    (tmp_path / "a.idx").write_text(form.format(0, size) + form.format(size, size))
    assert plain(list(records(tmp_path, numbered(range(2))))) == [{"n": [0]}, {"n": [1]}]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_files_in_a_stock_loader(tmp_path):
    for number in range(300):
        (tmp_path / f"part-{number:03}").write_bytes(numbered([number] * (number % 3)))
    for clutter in (".DS_Store", "dataset_info.json", "_SUCCESS"):
        (tmp_path / clutter).write_text("{}")
    expected = [number for number in range(300) for _ in range(number % 3)]
    dataset, open_files = sw.data.TFRecords(tmp_path), psutil.Process().num_fds()
    assert [dataset[index]["n"].item() for index in np.arange(300)] == expected
    assert psutil.Process().num_fds() - open_files <= 128
    for each in (dataset, pickle.loads(pickle.dumps(sw.data.TFRecords(os.path.join(tmp_path, "part-*"))))):
        assert (
            torch.cat([batch["n"] for batch in DataLoader(each, 50, num_workers=1)]).flatten().tolist()
            == expected
        )


def test_absent_and_ragged_features(tmp_path):
    data = framed(example({"n": [1], "s": [b"a"], "r": [1]}), example({"n": None, "r": [1, 2]}))
    (batch,) = batches(records(tmp_path, data, features=["n", "s"], defaults={"n": -1, "s": ""}), 2)
    assert plain(batch) == {"n": [[1], [-1]], "s": [[b"a"], [b""]]}
    for features, message in [
        (None, "no 'n'.* defaults="),
        ("r", "differ in length"),
        ("s", "record 1: .* no feature 's'"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            list(batches(records(tmp_path, data, features=features), 2))


def test_a_damaged_record_is_skipped_on_request(tmp_path):
    data = bytearray(numbered(range(4)))
    data[len(data) // 2 - 5] ^= 1
    source = batches(records(tmp_path, data), 4, on_error="skip")
    with pytest.warns(sw.ShardwiseWarning, match=r"a\.tfrecord, record 1"):
        assert (plain(list(source)), source.skipped) == ([{"n": [[0], [2], [3]]}], 1)


def test_the_cache_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SHARDWISE_CACHE", "~/cache")
    records(tmp_path, numbered([0]))
    assert list((tmp_path / "home/cache").glob("*-index.*"))
