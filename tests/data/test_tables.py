import bz2
import gzip
import json
import lzma

import pytest

import shardwise as sw
from shardwise.data import compression

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

TEXTS = ["Café “naïve” €3.", "Two\r\nlines\u2028and a \0", "2024-01-02", "12"]
LINES = [json.dumps({"id": number, "text": text}, ensure_ascii=False) for number, text in enumerate(TEXTS)]
CLEAN = "\n".join(LINES) + "\n"
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def documents(path, **options):
    blocks = sw.data.TextBlocks(path, str.encode, 1, separator=255, **options)
    return [each.decode() for each in bytes(block.item() for block in blocks).split(b"\xff")[:-1]]


def read(folder, data, name="a.jsonl", **options):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return documents(folder / name, **options)


def parquet(columns, **options):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", " \n\t\n") + "\x1a",
    "joined with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "escapes": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "other fields vary": "\n".join(
        json.dumps({"meta": meta, "text": text})
        for meta, text in zip([1, "a", {"text": [2]}, float("nan")], TEXTS, strict=True)
    ),
    "no text": '{"text": null}\n{"text": ""}\n' + CLEAN,
}


def test_everyday_variants_read_like_clean_jsonl(tmp_path, monkeypatch):
    for number, (name, data) in enumerate(VARIANTS.items()):
        assert read(tmp_path, data, f"{number}.JSONL") == TEXTS, name
    monkeypatch.setattr("shardwise.data.tables._BLOCK", 40)
    assert read(tmp_path, CLEAN.encode("utf-16"), "a.ndjson", encoding="cp1252") == TEXTS
    assert read(tmp_path, '{"body": "€"}'.encode("cp1252"), encoding="cp1252", column="body") == ["€"]
    assert read(tmp_path, CLEAN, column=None) == [CLEAN]


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_files_read_like_plain_ones(tmp_path, suffix):
    data = CODECS[suffix](CLEAN.encode())
    assert read(tmp_path, data + data, f"a.json.{suffix}") == TEXTS * 2
    assert read(tmp_path, data, "misnamed.jsonl") == read(tmp_path, CLEAN, f"plain.jsonl.{suffix}") == TEXTS
    assert read(tmp_path, CODECS[suffix](parquet({"text": TEXTS})), f"a.parquet.{suffix}") == TEXTS
    with pytest.raises(sw.DataError, match=rf"cut.jsonl.{suffix}: its \w+ data is damaged or cut off"):
        read(tmp_path, data[:-9], f"cut.jsonl.{suffix}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut o', "is not one whole JSON object .*column 10"),
        ('{"text": "a",}', "is not one whole JSON object"),
        ('{"text": "a"}{"text": "b"}', "is not one whole JSON object"),
        ('{"text": "a"} null {"text": "b"}', "is not one whole JSON object"),
        ('{"text":\n"a"}', "is not one whole JSON object"),
        ("// a comment", "is not one whole JSON object"),
        ("null", "is not a JSON object"),
        ('[{"text": "a"}]', "begins a JSON array"),
        ('{"content": "a"}', r"has no 'text', only \['content'\].* column="),
        ('{"text": 12}', "'text' is 12, which is not text"),
        (r'{"text": "\ud83d"}', "half of a character"),
        (r'{"text": "\udc00"}', "half of a character"),
        (b'{"text": "Caf\xe9"}', "not text in utf-8.* encoding="),
    ],
)
def test_a_broken_line_is_named_by_file_and_number(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr("shardwise.data.tables._BLOCK", 100)
    data = b"\r\n".join([CLEAN.encode(), line if isinstance(line, bytes) else line.encode(), CLEAN.encode()])
    with pytest.raises(sw.DataError, match=rf"a\.jsonl\.gz, line 6: .*{message}"):
        read(tmp_path, gzip.compress(data), "a.jsonl.gz")


def test_sizes_have_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_ANY_INFLATION_UP_TO", 1000)
    with pytest.raises(sw.DataError, match="decompression bomb"):
        read(tmp_path, gzip.compress(b"\n" * 100_000))
    monkeypatch.setattr("shardwise.data.tables._LONGEST_LINE", 20)
    with pytest.raises(sw.DataError, match="line 1: over 20 characters"):
        read(tmp_path, CLEAN)


def test_parquet_and_other_files_make_one_corpus(tmp_path):
    texts = [None, *TEXTS]
    columns = pa.array(texts), pa.array(texts, pa.large_string()), pa.array(texts).dictionary_encode()
    for number, column in enumerate(columns):
        data = parquet({"id": range(5), "text": column}, row_group_size=2, compression="zstd")
        (tmp_path / f"{number}.parquet").write_bytes(data)
    (tmp_path / "a.jsonl").write_bytes(CLEAN.encode())
    (tmp_path / "b.txt").write_text("plain")
    (tmp_path / "empty.jsonl").touch()
    assert documents(tmp_path) == [*TEXTS * 4, "plain"]


def test_a_folder_reads_as_it_was_downloaded_or_split(tmp_path):
    for name in ("README.md", "LICENSE", "dataset_infos.json", "_metadata"):
        (tmp_path / name).write_text(name)
    for name in ("a.jsonl.01", "a.jsonl.txt", "a.jsonl_ab"):
        (tmp_path / name).write_bytes(CLEAN.encode())
    assert documents(tmp_path) == TEXTS * 3
    assert documents([tmp_path / "README.md", tmp_path]) == ["README.md", *TEXTS * 3]
    assert len(documents(tmp_path, column=None)) == 7
    with pytest.raises(sw.UsageError, match="not from s3:// URLs"):
        documents("s3://bucket/a.jsonl")


def test_unreadable_parquet_is_explained(tmp_path):
    for data, message in [
        (parquet({"body": TEXTS}), r"a\.parquet has no 'text', only \['body'\]"),
        (parquet({"text": [None, [1]]}), r"a\.parquet, row 2: 'text' is \[1\]"),
        (parquet({"text": TEXTS})[:-9], r"Cannot read .*a\.parquet"),
    ]:
        with pytest.raises(sw.DataError, match=message):
            read(tmp_path, data, "a.parquet")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jl", CLEAN, "begins as JSONL with a field 'text'.* column=None"),
        ("a.json.1", "\ufeff\r\n" + CLEAN, "begins as JSONL"),
        ("a.csv", 'id;"text"\r\n1;a\r\n', "has a column 'text'.* column=None"),
        ("a.txt.gz", gzip.compress(b"text"), "is compressed with gzip"),
        ("000000_0", parquet({"text": TEXTS}), "is Parquet"),
    ],
    ids=["jl", "numbered", "csv", "gz", "hive"],
)
def test_what_is_no_plain_text_is_not_read_as_that(tmp_path, name, data, message):
    with pytest.raises(sw.DataError, match=f"{name} {message}"):
        read(tmp_path, data, name)


def test_text_may_begin_like_a_table(tmp_path):
    for text in ("text, and more", '{"a": {"text": 1}}', "{text}", "PAR1 is a receptor"):
        assert read(tmp_path, text, "a.txt") == [text]
    assert read(tmp_path, CLEAN, "a.jl", column=None) == [CLEAN]


def test_zstds_long_window_is_not_taken_for_damage(tmp_path):
    def frame(bits):
        data = CLEAN.encode()
        return b"\x28\xb5\x2f\xfd\0%c%s%s" % (
            bits - 10 << 3,
            (len(data) << 3 | 1).to_bytes(3, "little"),
            data,
        )

    assert read(tmp_path, frame(27), "a.jsonl.zst") == TEXTS
    with pytest.raises(sw.DataError, match="zstd -d --long=31"):
        read(tmp_path, frame(31), "a.jsonl.zst")
