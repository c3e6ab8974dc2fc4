import json
import pickle
import re

import av
import numpy as np
import pytest
import torch

import shardwise as sw
from tests.data.helpers import batches, shared


def write(path, codec="libvpx-vp9", frames=20, rotation=0, **options):
    """Frame n is a grey of 10(n + 1), at 10 frames a second."""
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, width=48, height=32, pix_fmt="yuv420p")
        if codec == "mpeg4":
            stream.codec_context.qmax = 2
        stream.codec_context.gop_size = 6
        stream.codec_context.max_b_frames = 0 if "vp9" in codec else 2
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.full((32, 48, 3), 10 * (number + 1), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def numbers(dataset):
    return [(clip.float().mean((1, 2, 3)) / 10 - 1).round().int().tolist() for clip, _ in dataset]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write(tmp_path_factory.mktemp("video") / "my clip.webm")


def listed(video, bounds, **options):
    (video.parent / "list").write_text(f"{video.name} 5 {bounds}\n")
    return sw.data.VideoClips(file_list=video.parent / "list", **options)


def test_dalis_recorded_clips(video):
    for case in json.loads(shared("dali/video.json").read_text())["cases"]:
        case["args"].pop("file_list_include_end", None)  # DALI's output shows that it changes nothing.
        if isinstance(case["frames"], str):
            with pytest.raises(sw.DataError):
                listed(video, case["start_end"], **case["args"])
        else:
            assert numbers(listed(video, case["start_end"], **case["args"])) == case["frames"], case


def test_public_files():
    folder = shared("public-files/video")
    notes = (folder.parent / "SOURCES.md").read_text()
    for file in folder.iterdir():
        pattern = rf"## video/{file.name}.*?Measured: \S+ \S+ (\d+)x(\d+) .*? (\d+) frames.*?index (\d)"
        width, height, count, index = map(int, re.search(pattern, notes, re.S).groups())
        clips = sw.data.VideoClips(file, sequence_length=1)
        assert (len(clips), clips[0][0].shape) == (count, (1, 3, height, width))
        with av.open(file) as container:
            for number, frame in enumerate(container.decode(container.streams[index])):
                if number in (0, 1, count // 3, count - 1):
                    assert np.array_equal(
                        clips[number][0][0].permute(1, 2, 0), frame.to_ndarray(format="rgb24")
                    )


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.h264", "libx264"),
    ],
)
def test_every_frame_is_found_in_any_container(tmp_path, name, codec):
    clips = sw.data.VideoClips(write(tmp_path / name, codec), sequence_length=2, step=1)
    assert numbers(clips) == [[first, first + 1] for first in range(19)]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.ts", "mpeg4", {}), ("a.mp4", "libx264", {"x264-params": "intra-refresh=1"})],
)
def test_a_seek_that_misses_the_key_frame_gives_no_made_up_picture(tmp_path, name, codec, options):
    scene = np.random.default_rng(0).integers(0, 256, (24, 60, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 25, options, width=128, height=96, gop_size=10, max_b_frames=0)
        for left in range(0, 100, 2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 128].copy())))
        container.mux(stream.encode())
    clips = sw.data.VideoClips(tmp_path / name, sequence_length=1)
    with av.open(tmp_path / name) as container:
        for (clip, _), frame in zip(clips, container.decode(video=0), strict=True):
            assert np.array_equal(clip[0].permute(1, 2, 0), frame.to_ndarray(format="rgb24"))


def test_bounds_and_padding(video):
    assert numbers(listed(video, "0.3 0.8", sequence_length=3, pad_mode="edge")) == [[3, 4, 5], [6, 7, 7]]
    assert numbers(listed(video, "1.85", sequence_length=1)) == [[18], [19]]
    assert listed(video, "0 0", sequence_length=20)[0][1] == 5
    for bounds, options, message in [
        ("2", {}, "line 1: .* beyond"),
        ("0.6 0.2", {}, "line 1: .* in that order"),
        ("0.5 3", {"file_list_format": "frames"}, "line 1: .* whole numbers"),
        ("", {"stride": 21}, "longest video has 20"),
    ]:
        with pytest.raises(sw.DataError, match=message):
            listed(video, bounds, sequence_length=1, **options)


def test_columns_choose_the_label_and_the_bounds(video):
    (table := video.parent / "table").write_text(f"von,bis,film,fold,action\n0.3,0.5,{video.name},1,5\n")
    part = sw.data.VideoClips(file_list=table, sequence_length=1, columns=("film", "action", "von", "bis"))
    whole = sw.data.VideoClips(file_list=table, sequence_length=1, columns=("film", "fold"))
    assert (numbers(part), part.labels, len(whole), whole.labels) == ([[3], [4]], [5], 20, [1])


def test_a_video_of_an_unlisted_type_is_not_left_out_in_silence(tmp_path):
    write(tmp_path / "run" / "a.webm", frames=2)
    (tmp_path / "run" / "poster.jpg").touch()
    assert len(sw.data.VideoClips(tmp_path, sequence_length=1)) == 2
    write(tmp_path / "run" / "b.ivf", frames=3)
    with pytest.raises(sw.DataError, match=r"run/b\.ivf.* extensions="):
        sw.data.VideoClips(tmp_path, sequence_length=1)
    assert len(sw.data.VideoClips(tmp_path, sequence_length=1, extensions=["webm", "ivf"])) == 5


def test_a_video_that_is_shorter_than_a_clip_is_named(tmp_path):
    write(tmp_path / "run" / "a.webm", frames=4)
    write(tmp_path / "walk" / "b.webm", frames=2)
    with pytest.warns(sw.ShardwiseWarning, match=r"b\.webm with 2\. They give no clip"):
        clips = sw.data.VideoClips(tmp_path, sequence_length=3)
    assert numbers(clips) == [[0, 1, 2]]


def test_class_folders_in_batches(tmp_path):
    write(tmp_path / "walk" / "a: 1.MKV", frames=4)
    write(tmp_path / "run" / "b.webm", frames=6)
    clips = pickle.loads(pickle.dumps(sw.data.VideoClips(tmp_path, sequence_length=2)))
    frames, labels = map(torch.cat, zip(*batches(clips, 2), strict=True))
    assert (clips.classes, labels.tolist(), frames.shape) == (
        ["run", "walk"],
        [0, 0, 0, 1, 1],
        (5, 2, 3, 32, 48),
    )


def test_a_phones_video_is_turned_upright(tmp_path):
    clips = sw.data.VideoClips(write(tmp_path / "a.mp4", "libx264", rotation=90), sequence_length=1)
    assert clips[0][0].shape == (1, 3, 48, 32)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_damaged_video_is_named(tmp_path, name):
    data = write(tmp_path / name, "mpeg4", **{"movflags": "faststart"} if "mp4" in name else {}).read_bytes()
    for content in (b"", b"<html>Not found</html>", data[:-50]):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(sw.DataError, match=name):
            sw.data.VideoClips(tmp_path / name, sequence_length=1)


def test_a_recording_with_no_key_frame_is_named(tmp_path):
    with av.open(write(tmp_path / "a.mkv", "libx264")) as whole, av.open(tmp_path / "b.mkv", "w") as part:
        stream = part.add_stream_from_template(whole.streams.video[0])
        for packet in whole.demux():
            if packet.size and not packet.is_keyframe:
                packet.stream = stream
                part.mux(packet)
    with pytest.raises(sw.DataError, match=r"b\.mkv: none of its frames"):
        sw.data.VideoClips(tmp_path / "b.mkv", sequence_length=1)
