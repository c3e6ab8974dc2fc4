import hashlib
import io
import pickle
import re
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset

import shardwise as sw
from shardwise.data.images import ImageDecoder
from tests.data.helpers import batches, on_ranks, seeded, shared

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def photo(height=48, width=64, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def encoded(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def read(folder, data, transform=None, **options):
    (folder / "class").mkdir(exist_ok=True)
    (folder / "class" / "image.jpg").write_bytes(data)
    return sw.data.ImageFiles(folder, transform=transform, **options)[0][0]


def tensor(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_public_files():
    folder = shared("public-files/images")
    notes = (folder.parent / "SOURCES.md").read_text()
    dataset = sw.data.ImageFiles(folder.parent, extensions=["jpg", "jpeg", "mpo", "png"], max_value=255)
    assert len(dataset) == len(list(folder.iterdir()))
    for file, (image, _) in zip(dataset.files, dataset, strict=True):
        name = file.rpartition("/")[2]
        shape, mean = re.search(rf"## images/{name}.*?RGB: \((.*?)\), mean \[(.*?)\]", notes, re.S).groups()
        assert (image.dtype, str(image.permute(1, 2, 0).shape)) == (torch.uint8, f"torch.Size([{shape}])")
        assert image.float().mean((1, 2)).tolist() == pytest.approx(
            list(map(float, mean.split(","))), abs=0.06
        )
        with Image.open(file) as expected:
            assert torch.equal(image, tensor(ImageOps.exif_transpose(expected))), name


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(tmp_path, orientation, format):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(photo(), format, exif=exif)
    expected = tensor(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[1] == (48 if orientation < 5 else 64)
    assert torch.equal(read(tmp_path, data), expected)
    assert torch.equal(read(tmp_path, data, transform := sw.data.ImageTransform(16)), transform(expected))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "GIF"), ("RGBA", "PNG"), ("1", "BMP"), ("LA", "PNG")],
)
def test_other_colour_modes(tmp_path, mode, format):
    data = encoded(photo().convert(mode), format)
    assert torch.equal(read(tmp_path, data), tensor(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(tmp_path, format):
    data = encoded(Image.fromarray(np.array([[0, 0x1234, 0xFFFF]], np.uint16)), format)
    assert read(tmp_path, data).tolist() == [[[0, 0x12, 0xFF]]] * 3


def grey(values, dtype, format="TIFF", **options):
    return encoded(Image.fromarray(np.array([values], dtype)), format, **options)


def retagged(tiff, tag, old, new):
    """Pillow writes neither signed TIFFs of 8 or 16 bits, nor inverted ones as they are."""
    entry = struct.pack("<HHI", tag, 3, 1)
    assert entry + struct.pack("<H", old) in tiff
    return tiff.replace(entry + struct.pack("<H", old), entry + struct.pack("<H", new))


def signed(values, bits):
    unsigned = np.array(values, f"i{bits // 8}").view(f"u{bits // 8}")
    return retagged(grey(unsigned, unsigned.dtype, tiffinfo={339: 1}), 339, 1, 2)


def colour_16(values):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", len(values), 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0" + np.repeat(values, 3).astype(">u2").tobytes()),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


SCALES = {
    "int32": (grey([0, 100, 255], np.int32), None, [0, 100, 255]),
    "dark int32": (grey([0, 1, 2], np.int32), None, [0, 1, 2]),
    "int16": (signed([0, 100, 255], 16), None, [0, 100, 255]),
    "int8": (signed([0, 100, 127], 8), None, [0, 100, 127]),
    "floats": (grey([0, 100 / 255, 1], np.float32), None, [0, 100, 255]),
    "black": (grey([0, 0], np.uint16), None, [0, 0]),
    "white is zero": (retagged(grey([0, 0xFFFF], np.uint16), 262, 1, 0), None, [255, 0]),
    "colour": (colour_16([0, 0x1234, 0xFFFF]), None, [0, 0x12, 0xFF]),
    "16 bits in int32": (grey([0, 0x1234, 0xFFFF], np.int32), 0xFFFF, [0, 0x12, 0xFF]),
    "8 bits in 16": (grey([0, 100, 255], np.uint16, "PNG"), 255, [0, 100, 255]),
    "12 bits in 16": (grey([0, 0x123, 0xFFF], np.uint16), 0xFFF, [0, 0x12, 0xFF]),
    "8 bits in floats": (grey([0, 100, 255], np.float32), 255, [0, 100, 255]),
    "small floats": (grey([0, 0.005, 0.01], np.float32), 0.02, [0, 63, 127]),
    "dark colour": (colour_16([0, 0x0234]), 0xFFFF, [0, 2]),
}


@pytest.mark.parametrize(("data", "max_value", "levels"), SCALES.values(), ids=SCALES)
def test_the_scale_comes_from_the_type_or_from_max_value(tmp_path, data, max_value, levels):
    options = {"max_value": max_value} if max_value else {}
    if options:
        with pytest.raises(sw.DataError, match=r"image\.jpg: .*max_value="):
            read(tmp_path, data)
    assert read(tmp_path, data, **options).tolist() == [[levels]] * 3


def test_values_that_no_scale_fits_are_refused(tmp_path):
    drawing = Image.new("RGBA", (2, 1))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    for data, options, words in [
        (encoded(drawing, "PNG"), {}, "lies in its transparency"),
        (signed([-5, 100], 8), {}, "from -5 to 100"),
        (signed([-1000, 100], 16), {"max_value": 4095}, "from -1000 to 100"),
        (grey([0, np.nan], np.float32), {}, "from nan"),
        (grey([0, 4096], np.uint16), {"max_value": 4095}, "4096 where white would be 4095"),
        (colour_16([0, 4095]), {"max_value": 4095}, "keeps the upper 8"),
    ]:
        with pytest.raises(sw.DataError, match=words):
            read(tmp_path, data, **options)
    assert torch.equal(read(tmp_path, JPEG, max_value=4095), read(tmp_path, JPEG))
    with pytest.raises(sw.UsageError, match="max_value must be a positive number"):
        read(tmp_path, JPEG, max_value=0)


def bomb(side):
    header = b"IHDR" + struct.pack(">II", side, side) + bytes([8, 2, 0, 0, 0])
    return (png := encoded(photo(), "PNG"))[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


JPEG = encoded(photo(), "JPEG")
PROGRESSIVE = encoded(photo(), "JPEG", progressive=True)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no image"),
        (b"<html>Not found</html>", "no image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "no image"),
        (JPEG[:-200], "Premature end"),
        (JPEG[:-200] + b"\xff\xd9", "premature end"),
        (encoded(photo(), "PNG")[:-200], "truncated"),
        (bomb(10_000), "decompression bomb"),
        (JPEG.replace(struct.pack(">BHH", 8, 48, 64), struct.pack(">BHH", 8, 60_000, 60_000)), "bomb"),
        (bomb(100_000), "decompression bomb"),
        (
            PROGRESSIVE[:-2] + PROGRESSIVE[PROGRESSIVE.rindex(b"\xff\xda") : -2] * 500 + b"\xff\xd9",
            "500 scans",
        ),
        (encoded(Image.fromarray(np.array([[7.0]], np.float32)), "TIFF"), "scale is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(tmp_path, data, words):
    with pytest.raises(sw.DataError, match=rf"image\.jpg: .*{words}"):
        read(tmp_path, data)


def test_harmless_faults_are_forgiven(tmp_path):
    at = JPEG.index(b"\xff\xdb")
    for data in (JPEG + b"trailer", JPEG[:at] + b"\0\0" + JPEG[at:]):
        assert torch.equal(read(tmp_path, data), read(tmp_path, JPEG))


@pytest.mark.filterwarnings("ignore")
@seeded
@given(st.sampled_from([JPEG, encoded(photo(8, 8), "PNG")]), st.integers(0, 10**6), st.binary(max_size=3))
def test_an_altered_image_reads_or_is_refused(tmp_path_factory, data, at, patch):
    at %= len(data)
    try:
        assert read(tmp_path_factory.mktemp("altered"), data[:at] + patch + data[at + 2 :]).shape[0] == 3
    except sw.DataError as error:
        assert "image.jpg" in str(error)  # noqa: PT017


@pytest.fixture
def folder(tmp_path):
    names = ["a/2.jpg", "a/10.JPEG", "B/deep/er/#1 x.Png", "é/1.jpg", "é/2.jpg"]
    clutter = [
        ".DS_Store",
        "a/.DS_Store",
        "a/._2.jpg",
        "a/.ipynb_checkpoints/2-checkpoint.jpg",
        "a/Thumbs.db",
    ]
    for name in [
        *names,
        *clutter,
        ".ipynb_checkpoints/x.jpg",
        "__MACOSX/a/2.jpg",
        "a/notes.txt",
        "README.md",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encoded(photo(seed=len(name)), "JPEG"))
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    return tmp_path


def test_class_folders_in_byte_order_without_clutter(folder):
    dataset = sw.data.ImageFiles(folder)
    assert (dataset.classes, dataset.labels) == (["B", "a", "é"], [0, 1, 1, 2, 2])
    assert [file.rpartition("/")[2] for file in dataset.files[:3]] == ["#1 x.Png", "10.JPEG", "2.jpg"]
    images, labels = next(iter(DataLoader(pickle.loads(pickle.dumps(dataset)), 5)))
    assert (images.shape, labels.tolist()) == ((5, 3, 48, 64), dataset.labels)
    with pytest.raises(sw.DataError, match="no images in class folders"):
        sw.data.ImageFiles(folder / "é")
    with pytest.raises(sw.DataError, match="Cannot list"):
        sw.data.ImageFiles(folder / "absent")
    (folder / "stray.jpg").write_bytes(JPEG)
    with pytest.raises(sw.DataError, match=r"no label: 1, such as stray\.jpg"):
        sw.data.ImageFiles(folder)


@pytest.mark.parametrize(("name", "extension"), [("scan.SGI", ".sgi"), ("download", "")])
def test_a_file_that_may_be_an_image_is_not_left_out_in_silence(folder, name, extension):
    (folder / "B" / "README").touch()
    photo().save(folder / "B" / "known.tga")
    assert len(sw.data.ImageFiles(folder)) == 6
    (folder / "B" / "README").unlink()
    photo().save(folder / "B" / name, "SGI")
    with pytest.raises(sw.DataError, match=f"B/{name}.* extensions="):
        sw.data.ImageFiles(folder)
    ((image, label),) = sw.data.ImageFiles(folder, extensions=[extension])
    assert (image.tolist(), label) == (tensor(photo()).tolist(), 0)
    with pytest.raises(sw.UsageError, match="takes a list"):
        sw.data.ImageFiles(folder, extensions="jpg")


def test_folders_that_would_give_wrong_labels(tmp_path):
    for name in ("train/cat", "train/dog", "val/cat"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.jpg").write_bytes(JPEG)
    with pytest.raises(sw.DataError, match=r"splits of the data.* train, val"):
        sw.data.ImageFiles(tmp_path)
    (tmp_path / "train" / "bird").symlink_to(tmp_path / "not mounted")
    with pytest.raises(sw.DataError, match="bird leads nowhere"):
        sw.data.ImageFiles(tmp_path / "train")


@pytest.mark.parametrize(("height", "width"), [(96, 128), (1200, 800)])
def test_the_transform_matches_pillows_antialiased_resize(tmp_path, height, width):
    data, side = encoded(photo(height, width), "JPEG", quality=95), min(height, width) * 7 // 8
    top, left = (height - side) // 2, (width - side) // 2
    expected = (
        Image.open(io.BytesIO(data))
        .crop((left, top, left + side, top + side))
        .resize((32, 32), Image.BILINEAR)
    )
    levels = (read(tmp_path, data, sw.data.ImageTransform(32)) * STD + MEAN) * 255
    assert (levels - tensor(expected)).abs().mean() < (
        0.1 if height < 100 else 1.5
    )  # The larger is shrunk early.


@pytest.mark.parametrize("shrink", [1, 2, 8])
@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
def test_stopping_early_leaves_the_rows_above_as_they_are(tmp_path, options, shrink):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (101, 67, 3), np.uint8))
    (tmp_path / "a").write_bytes(encoded(noise, "JPEG", **options))
    picture = ImageDecoder(tmp_path / "a")
    whole = picture.pixels(shrink)
    with Image.open(tmp_path / "a") as expected:
        expected.draft("RGB", (67 // shrink, 101 // shrink))
        assert np.array_equal(whole, expected)
    for rows in range(1, 102):
        kept = -(-rows // shrink)
        assert np.array_equal(picture.pixels(shrink, rows)[:kept], whole[:kept])


def test_stopping_early_still_notices_a_cut(tmp_path):
    with pytest.raises(sw.DataError, match="remature end"):
        read(tmp_path, encoded(photo(400, 64), "JPEG")[:-20], sw.data.ImageTransform(32))


def test_random_parts_have_the_right_sizes_places_and_flips():
    ramp = torch.arange(200, dtype=torch.uint8)
    image = torch.stack([ramp[:, None].expand(200, 200), ramp.expand(200, 200), ramp.expand(200, 200)])
    transform = sw.data.ImageTransform(200, augment=True, scale=(0.1, 0.5), mean=[0] * 3, std=[1 / 255] * 3)
    torch.manual_seed(0)
    corners = torch.stack([transform(image)[:2, [0, -1], [0, -1]] for _ in range(300)])
    rows, columns = (corners[..., 1] - corners[..., 0]).T
    areas, ratios = (rows + 1) * (columns.abs() + 1) / 200**2, columns.abs() / rows
    assert [areas.min(), areas.mean(), areas.max()] == pytest.approx([0.1, 0.3, 0.5], abs=0.02)
    assert [ratios.min(), ratios.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.03)
    assert [(columns < 0).float().mean(), corners.mean() / 200] == pytest.approx([0.5, 0.5], abs=0.07)
    assert transform(image[:, :1]).shape == (3, 200, 200)


def test_augmentation_is_the_same_on_any_world_and_by_any_path(folder):
    transform = sw.data.ImageTransform(16, augment=True)
    fast = sw.data.ImageFiles(folder, transform=transform)
    slow = sw.data.ImageFiles(folder, transform=lambda image: transform(image))

    def epochs(comm, dataset):
        source = batches(Subset(dataset, [4, 3, 2, 1, 0]), 2, comm, shuffle=True)
        return [images for _ in range(2) for images, _ in source]

    expected = torch.cat(epochs(None, fast))
    assert len({hashlib.sha1(image.numpy()).digest() for image in expected}) == 10
    assert torch.equal(torch.cat(epochs(None, slow)), expected)
    shares = on_ranks(3, lambda comm: epochs(comm, fast))
    assert torch.equal(torch.cat([torch.cat(step) for step in zip(*shares, strict=True)]), expected)


def test_a_subclass_is_read_through_its_own_index(folder):
    class Shifted(sw.data.ImageFiles):
        def __getitem__(self, index):
            return super().__getitem__(index)[1] + 10

    assert next(iter(batches(Shifted(folder, transform=sw.data.ImageTransform(8)), 2))).tolist() == [10, 11]


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"scale": (0.5, 0.1)}, {"mean": [124, 116, 104]}, {"std": 1}]
)
def test_bad_transforms(options):
    with pytest.raises(sw.UsageError, match=next(iter(options))):
        sw.data.ImageTransform(**options)


def test_a_list_of_transforms_and_a_slice_are_refused(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "cat/1.png")
    with pytest.raises(sw.UsageError, match=r"function of \(image\), not a list"):
        sw.data.ImageFiles(tmp_path, transform=[torch.neg])
    with pytest.raises(sw.UsageError, match="Subset"):
        sw.data.ImageFiles(tmp_path)[:1]


@pytest.mark.parametrize(
    ("reader", "module", "extra"),
    [
        ("ImageFiles", "simplejpeg", "images"),
        ("TFRecords", "google_crc32c", "tfrecord"),
        ("VideoClips", "av", "video"),
    ],
)
def test_a_missing_extra_gives_its_install_line(monkeypatch, reader, module, extra):
    for name in [name for name in sys.modules if name.startswith(f"shardwise.data.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(sw.data, extra, raising=False)
    with pytest.raises(sw.UsageError, match=f"pip install .*{module.replace('_', '-')}"):
        getattr(sw.data, reader)
