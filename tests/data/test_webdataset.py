import gzip
import io
import pickle
import sys
import tarfile

import numpy as np
import pytest
import torch

import shardwise as sw
from tests.data.helpers import batches, resumed_on_other_ranks


def tar(files, format=tarfile.PAX_FORMAT):
    """A content that is a pair is a link's type and target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            header = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (header.type, header.linkname), content = content, b""
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def numbered(numbers):
    return tar({f"{n}.{field}": str(n).encode() for n in numbers for field in ("cls", "txt")})


def shard(folder, data, **options):
    (folder / "a.tar").write_bytes(data)
    return sw.data.WebDataset(folder / "a.tar", **options)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def test_fields_are_decoded_by_their_extension(tmp_path):
    files = {"a.cls": b"7\n", "a.TXT": "\ufeffé".encode(), "a.meta.json": b'{"n": 1}', "a.npy": npy([2.5])}
    files["a.pkl"] = pickle.dumps(1)
    dataset = shard(tmp_path, tar(files))
    expected = {
        "__key__": "a",
        "cls": 7,
        "txt": "é",
        "meta.json": {"n": 1},
        "npy": 2.5,
        "pkl": files["a.pkl"],
    }
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == [expected]
    assert list(shard(tmp_path, tar(files), fields=["id;cls", "__key__"], raw=True)) == [(b"7\n", "a")]


@pytest.mark.parametrize("transform", [None, sw.data.ImageTransform(8), torch.Tensor.float])
def test_images_come_as_from_image_files(tmp_path, transform):
    image = pytest.importorskip("PIL.Image").fromarray(np.arange(720, dtype=np.uint8).reshape(20, 12, 3))
    (folder := tmp_path / "images" / "cat").mkdir(parents=True)
    for name in ("0.jpg", "1.png"):
        image.save(folder / name)
    data = tar({path.name: path.read_bytes() for path in sorted(folder.iterdir())} | {"2.jpg": b"junk"})
    dataset = shard(tmp_path, data, fields=["jpg;png"], transform=transform)
    for index, (expected, _) in enumerate(sw.data.ImageFiles(folder.parent, transform=transform)):
        assert dataset[index][0].equal(expected)
    with pytest.raises(sw.DataError, match=r"'2\.jpg' in .*a\.tar: it is no image"):
        dataset[2]


def test_images_name_their_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "shardwise.data.images", raising=False)
    monkeypatch.delattr(sw.data, "images", raising=False)
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(sw.UsageError, match=r'images extra\. Run: pip install "pillow'):
        shard(tmp_path, tar({"a.jpg": b""}))[0]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_shards_as_people_make_them(tmp_path, format):
    long = "é" * 120
    files = [
        ("./v1.0", (tarfile.DIRTYPE, "")),
        ("./v1.0/a.cls", b"1"),
        (f"{long}.cls", b"2"),
        ("./v1.0/._a.txt", b"\xff"),
        ("./v1.0/a.txt", b"one"),
        ("README", b""),
        (f"{long}.txt", (tarfile.LNKTYPE, "./v1.0/a.txt")),
    ]
    data = tar(files, format) * 2
    expected = [{"__key__": "v1.0/a", "cls": 1, "txt": "one"}, {"__key__": long, "cls": 2, "txt": "one"}]
    assert list(shard(tmp_path, data)) == list(shard(tmp_path, gzip.compress(data))) == expected * 2


def test_an_epoch_of_shards_resumes_on_other_ranks(tmp_path):
    for number, numbers in enumerate([range(5), [], range(5, 14)], start=8):
        (tmp_path / f"train-{number:02}.tar").write_bytes(numbered(numbers))
        (tmp_path / f"train-{number:02}_stats.json").write_text("{}")
    dataset = sw.data.WebDataset(tmp_path / "train-{08..10}.tar")
    assert dataset.files == sw.data.WebDataset(tmp_path).files
    assert dataset.files[::-1] == sw.data.WebDataset(tmp_path / "train-{10..08}.tar").files
    resumed, whole = resumed_on_other_ranks(
        dataset, lambda run, batch: list(zip(run.gather(batch["cls"]).tolist(), batch["txt"], strict=True))
    )
    assert resumed == whole
    assert sorted(pair for batch in whole for pair in batch) == [(n, str(n)) for n in range(14)]
    with pytest.raises(sw.DataError, match=r"no file at .*train-11\.tar"):
        sw.data.WebDataset(tmp_path / "train-{08..11}.tar")


def test_a_damaged_shard_never_reads_as_a_shorter_one(tmp_path):
    data = numbered(range(3))
    cuts = [data[:size] for size in (0, 100, 1024, 1100, 1540, 2048, 6144)]
    for damaged in [*cuts, data[:2048] + b"x" + data[2049:], b"text" * 200]:
        with pytest.raises(sw.DataError, match=r"a\.tar is no tar file, or is damaged or cut off"):
            shard(tmp_path, damaged)
    for files, message in [({"a.jpg": (tarfile.SYMTYPE, "/b.jpg")}, "is a link"), ({"a": b""}, "no sample")]:
        with pytest.raises(sw.DataError, match=message):
            shard(tmp_path, tar(files))


def test_a_bad_sample_is_named_and_can_be_skipped(tmp_path):
    files = {"a.cls": b"cat", "b.txt": b"", "c.npy": npy(np.array([{}])), "d.cls": b"4"}
    dataset = shard(tmp_path, tar(files), fields=["cls;npy"])
    for index, message in enumerate(
        [r"'a\.cls' in .*a\.tar", "'b' has no cls or npy, only txt", "allow_pickle"]
    ):
        with pytest.raises(sw.DataError, match=message):
            dataset[index]
    with pytest.warns(sw.ShardwiseWarning, match="skipped"):
        assert [labels.tolist() for (labels,) in batches(dataset, 4, on_error="skip")] == [[4]]


def test_the_index_and_inflated_copies_follow_the_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(cache := tmp_path / "cache"))
    before = shard(tmp_path, numbered([1]))
    assert [sample["cls"] for sample in shard(tmp_path, numbered(range(2, 9)))] == [*range(2, 9)]
    with pytest.raises(sw.DataError, match="has changed"):
        before[0]
    dataset = shard(tmp_path, gzip.compress(numbered([5])))
    (copy,) = cache.glob("*-tar.*")
    copy.unlink()
    assert dataset[0]["cls"] == 5
