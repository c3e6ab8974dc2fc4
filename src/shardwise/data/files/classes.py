"""Samples in a folder for each class. A file is left out only if it is surely no sample."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.data.files.finding import Path, absolute, entries_of, walk
from shardwise.errors import DataError, UsageError

_SAMPLES = {
    "image": "jpg jpeg jpe jfif pjpeg mpo png apng bmp dib gif tif tiff webp avif heic heif jp2 j2k jpf jpx "
    "pbm pgm pnm ppm pcx qoi tga",
    "video": "mp4 m4v mov qt mkv webm avi mpg mpeg ts mts m2ts wmv asf flv ogv 3gp 3g2 vob mxf y4m",
}
# Notes, annotations, scripts, subtitles and sound. A GIF may be a video.
_NEVER_SAMPLES = (
    "txt md rst html pdf log csv tsv xlsx json jsonl xml xmp aae yaml yml toml ini db md5 sha256 idx cache "
    "py ipynb sh srt vtt wav mp3 m4a flac"
)
MEDIA = frozenset(" ".join(_SAMPLES.values()).split())
_NOTES = ("readme", "license", "licence", "copying", "icon\r")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


@dataclass
class Labelled:
    files: list[str]
    labels: list[int]
    classes: list[str]


def class_folders(root: Path, noun: str, extensions: Iterable[str] | None) -> Labelled:
    """Each folder in `root` is a class. Labels follow their names, sorted by bytes, as in DALI."""
    root, known = absolute(root), _SAMPLES[noun].split()
    wanted = set(known) if extensions is None else _checked(extensions)
    entries = entries_of(root)
    folders = [entry for entry in entries if entry.is_dir()]
    found = Labelled([], [], [folder.name for folder in folders])
    if len(folders) > 1 and {name.lower() for name in found.classes} <= _SPLITS:
        raise DataError(
            f"The folders in {root} are splits of the data, and would become its classes: "
            f"{', '.join(found.classes)}. Name one of them as the root, or pass file_list=."
        )
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path):
            raise DataError(
                f"The link {entry.path} leads nowhere. If it is a class, the others would get wrong labels. "
                "Mend or remove it."
            )
    others: list[str] = []
    for label, folder in enumerate(folders):
        for file in walk(folder.path):
            (found.files if _extension(file) in wanted else others).append(file)
        found.labels += [label] * (len(found.files) - len(found.labels))
    if extensions is None:
        _check_left_out(others, root, noun)
    if not found.files:
        raise DataError(
            f"{root} has no {noun}s in class folders, as in {os.path.join(root, 'cats', '1.' + known[0])}. "
            "Name the folder that holds the classes, or pass file_list=."
        )
    if strays := [entry.name for entry in entries if entry.is_file() and _extension(entry.name) in wanted]:
        raise DataError(
            f"{root} has {noun}s that are in no class folder, and so have no label: {len(strays):,}, such as "
            f"{strays[0]}. Move them into a class or out of the folder, or pass file_list=."
        )
    return found


def _check_left_out(files: list[str], root: str, noun: str) -> None:
    harmless = MEDIA - {"gif"} | {*_NEVER_SAMPLES.split()}
    if unknown := [
        file
        for file in files
        if _extension(file) not in harmless and os.path.basename(file).lower() not in _NOTES
    ]:
        example = [_SAMPLES[noun].split()[0], _extension(unknown[0])]
        raise DataError(
            f"The class folders in {root} hold files that may or may not be {noun}s: {len(unknown):,}, such "
            f"as {os.path.relpath(unknown[0], root)}. Name the types to read, as in extensions={example!r}, "
            "and all others are left out."
        )


def _checked(extensions: Iterable[str]) -> set[str]:
    given = list(extensions) if isinstance(extensions, Iterable) and not isinstance(extensions, str) else []
    if not given or not all(isinstance(each, str) and "." not in each[1:] for each in given):
        raise UsageError(f"extensions takes a list such as ['jpg', 'png'], not {extensions!r}.")
    return {each.lower().removeprefix(".") for each in given}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()
