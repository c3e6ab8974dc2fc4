"""Finds labelled files: in a folder for each class, or in a list.

In class folders, a file is left out only if it is surely no sample.

A list has DALI's format, `name label [start [end]]`, as people and spreadsheets save it. A name may hold
spaces, commas and digits, so a line is read from the right, and the files that exist decide between its
readings. Under a header with other columns, a line is a row of that table and nothing else.
"""

import csv
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwise._utils.files import quoted, shortened
from shardwise.data.files import Path, absolute, entries_of, read_lines, walk
from shardwise.errors import DataError, UsageError

# --- Class folders ---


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
_MEDIA = frozenset(" ".join(_SAMPLES.values()).split())
_NOTES = ("readme", "license", "licence", "copying", "icon\r")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def class_folders(
    root: Path, noun: str, extensions: Iterable[str] | None
) -> tuple[list[str], list[int], list[str]]:
    """The files, their labels and the classes: the folders in `root`, sorted by bytes as in DALI."""
    root, known = absolute(root), _SAMPLES[noun].split()
    wanted = set(known) if extensions is None else _checked_extensions(extensions)
    entries = entries_of(root)
    folders = [entry for entry in entries if entry.is_dir()]
    classes = [folder.name for folder in folders]
    if len(folders) > 1 and {name.lower() for name in classes} <= _SPLITS:
        raise DataError(
            f"The folders in {root} are splits of the data, and would become its classes: "
            f"{', '.join(classes)}. Name one of them as the root, or pass file_list=."
        )
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path):
            raise DataError(
                f"The link {entry.path} leads nowhere. If it is a class, the others would get wrong labels. "
                "Mend or remove it."
            )
    files: list[str] = []
    labels: list[int] = []
    others: list[str] = []
    for label, folder in enumerate(folders):
        for file in walk(folder.path):
            (files if _extension(file) in wanted else others).append(file)
        labels += [label] * (len(files) - len(labels))
    if extensions is None:
        _refuse_unknown_types(others, root, noun)
    if not files:
        raise DataError(
            f"{root} has no {noun}s in class folders, as in {os.path.join(root, 'cats', '1.' + known[0])}. "
            "Name the folder that holds the classes, or pass file_list=."
        )
    if strays := [entry.name for entry in entries if entry.is_file() and _extension(entry.name) in wanted]:
        raise DataError(
            f"{root} has {noun}s that are in no class folder, and so have no label: {len(strays):,}, such as "
            f"{strays[0]}. Move them into a class or out of the folder, or pass file_list=."
        )
    return files, labels, classes


def _refuse_unknown_types(files: list[str], root: str, noun: str) -> None:
    harmless = _MEDIA - {"gif"} | {*_NEVER_SAMPLES.split()}
    unknown = [
        f for f in files if _extension(f) not in harmless and os.path.basename(f).lower() not in _NOTES
    ]
    if unknown:
        example = [_SAMPLES[noun].split()[0], _extension(unknown[0])]
        raise DataError(
            f"The class folders in {root} hold files that may or may not be {noun}s: {len(unknown):,}, such "
            f"as {os.path.relpath(unknown[0], root)}. Name the types to read, as in extensions={example!r}, "
            "and all others are left out."
        )


def _checked_extensions(extensions: Iterable[str]) -> set[str]:
    given = list(extensions) if isinstance(extensions, Iterable) and not isinstance(extensions, str) else []
    if not given or not all(isinstance(each, str) and "." not in each[1:] for each in given):
        raise UsageError(f"extensions takes a list such as ['jpg', 'png'], not {extensions!r}.")
    return {each.lower().removeprefix(".") for each in given}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


# --- A list's header ---

_FILE = r"((file|image|img|video|clip)(name|file)?|name|.*(path|filename))s?"
_SAMPLE = r"(image|img|video|clip)?(file)?(path|name)?s?"
_SAMPLE_ID = r"(image|img|video|clip)id"
_LABEL = r"label(s|id|idx|index)?"
_CLASS = r"(label|class|target|category)(s|es|id|idx|index)?"
_UNITS = {"timestamps": "(t|time|timestamp|s|secs?|seconds)?", "frames": "(frame|idx|index)?"}
_BOUNDS = {"start": "(start|begin|from)", "end": "(end|stop|to)"}
_NO_BOUND = r"|unnamed\d*|.*id|index|fps|width|height|split|fold|(n|num)frames"
_MOST_QUOTED = 8

_NUMBER = re.compile(r"[+-]?(\d{1,18}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


class _BadLine(Exception):
    """Its text is the cause. Whoever catches it knows the file and the line."""


class _Header:
    """Finds which column is which: as `columns=` says, or by the titles where they leave no doubt.

    `unit` is that of start and end, in a list that may have them. `chosen` is the user's `columns=`.
    """

    def __init__(
        self, line: str, delimiter: str | None, unit: str | None, chosen: Sequence[str] | None
    ) -> None:
        self.cells, self.delimiter = _cells(line, delimiter), delimiter
        self._unit, self._is_chosen = unit, chosen is not None
        self._titles = list(map(_plain, self.cells))
        self._bounds: dict[str, list[int]] = {}
        # For each role, the columns that may have it.
        if chosen is not None:
            self._files, self._labels, *bounds = (
                [column for column, cell in enumerate(self.cells) if cell == title]
                or self._titled(re.escape(_plain(title) or title))
                for title in chosen
            )
            self._bounds = dict(zip(_BOUNDS, bounds, strict=False))
            return
        self._files = self._titled(_FILE)
        # Beside other columns, y is as often a coordinate.
        y = self._titled("y") if len(self.cells) == 2 else []
        self._labels = self._titled(_LABEL) or self._titled(_CLASS) or y
        for role, word in _BOUNDS.items():
            if not (unit and (columns := self._titled(_UNITS[unit] + word + _UNITS[unit]))):
                break
            self._bounds[role] = columns

    @property
    def names_a_column(self) -> bool:
        """Whether it may be a header."""
        return self.names_both or (
            not self._is_chosen and len(self.cells) > 1 and bool(self._files or self._labels)
        )

    @property
    def names_both(self) -> bool:
        """Whether it is surely a header."""
        return all([self._files, self._labels, *self._bounds.values()])

    @property
    def is_usual(self) -> bool:
        """Whether it says no more than `name label [start [end]]`."""
        roles = [self._files or [0], self._labels, *self._bounds.values()]
        if self._is_chosen and self._unit:  # Numbers without a title would be taken for start and end.
            return False
        return roles == [[column] for column in range(len(self.cells))]

    def fields(self, line: str, is_file: Callable[[str], object]) -> list[str]:
        """The name, the label, and start and end as far as the line has them."""
        row = _cells(line, self.delimiter)
        # Between blanks an empty field cannot be seen, so only a last start and end may be left out.
        lacking = set(range(len(row), len(self.cells)))
        if self.delimiter is None and lacking - {columns[0] for columns in self._bounds.values()}:
            raise _BadLine(f"it has fewer fields than the header's {len(self.cells)}. Fill them in.")
        if any(row[len(self.cells) :]):
            raise _BadLine(
                f"it has more fields than the header's {len(self.cells)}. Put a name that holds the "
                "separator in quotes, or give each column a title."
            )
        row = row + [""] * (len(self.cells) - len(row))
        roles = {"name": self._file_columns(row, is_file), "label": self._label_columns(row), **self._bounds}
        for role, columns in roles.items():
            if len(columns) != 1:
                raise self.ambiguity(role, columns)
        used = [columns[0] for columns in roles.values()]
        if self._unit and not self._is_chosen and len(self._bounds) < len(_BOUNDS):
            self._check_for_other_bounds(row, used)
        fields = [row[column] for column in used]
        while len(fields) > 2 and not fields[-1]:
            fields.pop()
        return fields

    def ambiguity(self, role: str, columns: Sequence[int] = ()) -> _BadLine:
        candidates = _listed([self.cells[column] for column in columns], " or ")
        found = f"the {role} may be {candidates}" if columns else f"no column is surely the {role}"
        remedy = "Give those columns different titles." if self._is_chosen else self._remedy()
        return _BadLine(f"{found}. {remedy}")

    def _remedy(self) -> str:
        roles = "name, label[, start[, end]]" if self._unit else "name, label"
        return f"The columns are {_listed(self.cells)}. Pass their titles as columns=({roles})."

    def _file_columns(self, row: list[str], is_file: Callable[[str], object]) -> list[int]:
        """A column of images or videos is a candidate whatever its title, as `mask` is beside `image`."""
        if not self._is_chosen:
            self._files += [
                column
                for column, cell in enumerate(row)
                if column not in self._files and (_is_media(cell) or (not self._files and is_file(cell)))
            ]
            # Beside `image_id`, a `mask_path` or the like is not surely the sample itself.
            if not any(re.fullmatch(_SAMPLE, self._titles[column]) for column in self._files):
                return sorted({*self._files, *self._titled(_SAMPLE_ID)})
        return sorted(self._files)

    def _label_columns(self, row: list[str]) -> list[int]:
        """Of `class` and `class_id`, one may hold the classes' names."""
        if len({self._titles[column][:5] for column in self._labels}) == 1 and len(self._labels) > 1:
            numbers = [column for column in self._labels if _NUMBER.fullmatch(row[column])]
            if len(numbers) == 1 and all(row[column] for column in self._labels):
                self._labels = numbers
        return self._labels

    def _check_for_other_bounds(self, row: list[str], used: list[int]) -> None:
        """A column of numbers may be a start or an end by another title, or in another unit."""
        for column, cell in enumerate(row):
            is_known = column in used or re.fullmatch(f"{_NO_BOUND}|{_CLASS}", self._titles[column])
            if not is_known and re.fullmatch(r"[\d.,:]*\d", cell):
                raise _BadLine(
                    f"the column {quoted(self.cells[column])} would be ignored. {self._remedy()} "
                    f"Start and end must be in the unit of file_list_format={self._unit!r}."
                )

    def _titled(self, pattern: str) -> list[int]:
        return [column for column, title in enumerate(self._titles) if re.fullmatch(pattern, title)]


def _listed(titles: Sequence[str], joint: str = ", ") -> str:
    rest = len(titles) - _MOST_QUOTED
    return joint.join(map(quoted, titles[:_MOST_QUOTED])) + (f" and {rest:,} more" if rest > 0 else "")


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _is_media(cell: str) -> bool:
    stem, _, extension = cell.rpartition(".")
    return bool(stem) and extension.lower() in _MEDIA and "://" not in stem


# --- A list's lines ---

_DELIMITERS = ("\t", ";", ",", "|", None)  # None is any run of blanks.
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}  # noqa: RUF001
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_PATH = re.compile(r"\.(?=\d*[a-zA-Z])\w{1,16}$|[/\\]")
_MOST_TITLES = 100  # Lines above the first entry, other than comments.


class ListEntry(NamedTuple):
    file: str
    label: int
    bounds: tuple[float, ...] = ()
    line: int = 0


def read_list(
    path: Path,
    root: Path | None,
    encoding: str | None,
    *,
    bounds: str | None = None,
    columns: Sequence[str] | None = None,
) -> Iterator[ListEntry]:
    """Names are relative to `root`, or else to the list. `bounds` is the unit of start and end, if any."""
    path = absolute(path)
    parser = _Parser(os.path.dirname(path) if root is None else absolute(root), bounds, columns)
    for number, line in read_lines(path, encoding):
        try:
            entry = parser.parse(line, number)
        except (_BadLine, csv.Error) as cause:
            raise DataError(f"{path}, line {number:,}: {cause}") from None
        if entry:
            yield entry
    if not parser.has_entries:
        raise DataError(f"{path} lists no file. Each line should be {parser.line_format}.")


def check_list_arguments(file_list: Path | None, columns: object, extensions: object, most: int) -> None:
    if file_list is not None and extensions is not None:
        raise UsageError("extensions= chooses files in class folders. With file_list=, leave it out.")
    if columns is None:
        return
    if file_list is None:
        raise UsageError("columns= chooses columns of a list. Pass file_list= too, or leave it out.")
    titles = columns if isinstance(columns, list | tuple) else ()
    if not (all(isinstance(title, str) for title in titles) and 2 <= len(set(titles)) == len(titles) <= most):
        roles = "name and the label" if most == 2 else "name, the label, and any start and end"
        raise UsageError(
            f"columns takes the titles of the {roles}, such as ('path', 'label'), not {columns!r}."
        )


class _Parser:
    def __init__(self, folder: str, bounds: str | None, columns: Sequence[str] | None) -> None:
        self.line_format = "`name label [start [end]]`" if bounds else "`name label`"
        self.has_entries = False
        self._folder, self._bounds, self._most_numbers = folder, bounds, 3 if bounds else 1
        self._columns = columns
        self._delimiters = list(_DELIMITERS)
        self._header: _Header | None = None
        self._table: _Header | None = None
        """The header, unless its columns are the usual ones: then reading from the right forgives more."""
        self._titles: list[str] = []  # The lines so far that are neither an entry nor a known header.
        self._listing = functools.cache(_listing)  # One call for a folder, not one for each of its files.

    def parse(self, line: str, number: int) -> ListEntry | None:
        if not line.strip().strip(',;|\t "'):
            return None  # A spreadsheet's empty row.
        is_comment, doubt = line.strip().lstrip('"').startswith(("#", "//")), None
        try:
            readings = self._readings(line)
        except _BadLine as cause:
            readings, doubt = [], cause
        if not readings:
            if is_comment:
                self._read_comment(line)
            elif not self._is_preamble(line):
                raise doubt or _BadLine(self._diagnose(line))
            return None
        if len(readings) > 1:
            names = " or ".join(quoted(os.path.basename(file)) for file, _ in readings)
            raise _BadLine(f"the name may be {names}, and both exist. Put it in quotes.")
        file, (label, *bounds) = readings[0]
        if is_comment and self._table and not self._locate(_cells(line, self._table.delimiter)[0]):
            raise _BadLine("it may be a comment or an entry. Delete it, or the mark at its start.")
        if not self.has_entries:
            self._check_titles()
        if not float(label).is_integer():
            raise _BadLine(
                f"the label {shortened(label)} is not a whole number. Each line should be {self.line_format}."
            )
        for count in filter(_THOUSANDS.fullmatch, [label, *bounds] if self._bounds == "frames" else [label]):
            raise _BadLine(
                f"labels and frames are whole numbers, so write {count!r} without a point or comma."
            )
        self.has_entries = True
        whole = int(label) if label.lstrip("+-").isdigit() else int(float(label))
        return ListEntry(file, whole, tuple(float(bound.replace(",", ".")) for bound in bounds), number)

    def _readings(self, line: str) -> list[tuple[str, list[str]]]:
        for delimiter in self._delimiters[:1] if self._table else self._delimiters:
            splits = self._splits(line, delimiter)
            if found := [(file, numbers) for name, numbers in splits if (file := self._locate(name))]:
                if delimiter != self._delimiters[0]:
                    self._prefer(delimiter)
                return found
        return []

    def _prefer(self, delimiter: str | None) -> None:
        self._delimiters.sort(key=lambda other: other != delimiter)

    def _splits(self, line: str, delimiter: str | None) -> Iterator[tuple[str, list[str]]]:
        """The ways to read the line as a name and numbers."""
        if self._table:
            candidates = [self._table.fields(line, self._locate)]
        else:
            line = line.strip().rstrip(",;|\t ") if delimiter else line.strip()
            splits = (line.rsplit(delimiter, count) for count in range(1, self._most_numbers + 1))
            candidates = [split for count, split in enumerate(splits, start=1) if len(split) > count]
        for name, *fields in candidates:
            numbers = [_unquoted(field) for field in fields]
            if _NUMBER.fullmatch(numbers[0]) and all(map(_is_number, numbers[1:])):
                yield name.strip(), numbers

    def _locate(self, name: str) -> str | None:
        for spelling in (name, _unquoted(name), _unquoted(name).replace("\\", "/")):
            folder, file = os.path.split(os.path.join(self._folder, spelling))
            if file in self._listing(folder):
                return os.path.join(folder, file)
        for normal_form in ("NFC", "NFD"):  # macOS spells accents its own way.
            if os.path.isfile(
                path := os.path.join(self._folder, unicodedata.normalize(normal_form, spelling))
            ):
                return path
        return None

    def _is_preamble(self, line: str) -> bool:
        """Whether the line is a header or a title. One with a file's name in it is a faulty entry instead."""
        header = self._as_header(line)
        cells, is_header = header.cells, header.names_a_column
        if not (is_header and self._columns):
            if any(_PATH.search(cell) or self._locate(cell) for cell in cells):
                return False
            if _NUMBER.fullmatch(cells[-1]) or (self._header and any(map(_NUMBER.fullmatch, cells))):
                return False
        if self.has_entries:  # Lists that were joined end to end.
            is_header = is_header and header.names_both
        elif header.delimiter is None and not header.names_both:
            is_header = False  # "All my images" is no header, unless the entries are separated by blanks too.
        if is_header:
            self._header = header
            self._table = None if header.is_usual else header
            self._prefer(header.delimiter)
        elif not self.has_entries:
            self._titles.append(line)
        return (is_header or not self.has_entries) and len(self._titles) <= _MOST_TITLES

    def _read_comment(self, line: str) -> None:
        """NumPy writes a header as a comment, such as `# path,fold`. Prose has blanks between its words."""
        if not (self.has_entries or self._header):
            header = self._as_header(text := line.strip().lstrip("# "))
            if header.delimiter and header.names_a_column and not any(" " in cell for cell in header.cells):
                self._is_preamble(text)

    def _as_header(self, line: str) -> _Header:
        """By the delimiter that gives a header if there is one, since a title may hold another delimiter."""
        delimiters = [each for each in _DELIMITERS if each and each in line] or _DELIMITERS[-1:]
        headers = [_Header(line, each, self._bounds, self._columns) for each in delimiters]
        return max(headers, key=lambda header: header.names_both)

    def _check_titles(self) -> None:
        """The first entry was read as `name label`, which a header that we do not understand may deny."""
        if self._header:
            return
        if self._columns:
            raise _BadLine(self._no_header())
        for line in reversed(self._titles):
            header = self._as_header(line)
            if header.is_usual:
                return
            if (header.delimiter is not None or self._delimiters[0] is None) and any(header.cells[1:]):
                raise _BadLine(f"{header.ambiguity('label')} If that line is no header, put # before it.")

    def _no_header(self) -> str:
        last = self._as_header(self._titles[-1]).cells if self._titles else []
        found = f" The line above has {_listed(last)}." if last else ""
        return f"no header above it has the titles {_listed(self._columns or ())}.{found} Correct columns=."

    def _diagnose(self, line: str) -> str:
        if self._columns and not self._header:
            return self._no_header()
        if self._table:
            name, label, *_ = self._table.fields(line, self._locate)
            if self._locate(name) and not _NUMBER.fullmatch(label):
                return f"the label {quoted(label)} is not a whole number. Correct it, or pass other columns=."
            has_file = bool(self._locate(name))
        else:
            has_file = any(self._locate(_cells(line.strip(), each)[0]) for each in self._delimiters)
        for delimiter in () if has_file else self._delimiters:
            for name, _ in self._splits(line, delimiter):
                return f"{self._folder} has no file {quoted(_unquoted(name))}. Correct it, or pass root=."
        hint = " For a table of other columns, pass columns=." if self._titles and not self._header else ""
        return (
            f"{quoted(line.strip())} is not {self.line_format}, with plain numbers, and a whole number for "
            f"the label.{hint}"
        )


def _is_number(bound: str) -> bool:
    return bool(_NUMBER.fullmatch(bound.replace(",", ".")))  # It may have a decimal comma.


def _cells(line: str, delimiter: str | None) -> list[str]:
    line = line if delimiter else re.sub(r"\s", " ", line.strip())
    cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _unquoted(field: str) -> str:
    field = field.strip()
    if len(field) > 1 and _QUOTES.get(field[0]) == field[-1]:
        return field[1:-1].replace('""', '"')
    return field


def _listing(folder: str) -> set[str]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name for entry in entries if entry.is_file()}
    except OSError:
        return set()
