"""Which column of a file list is which: as `columns=` says, or by the header where that leaves no doubt."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence

from shardwise._text import quoted
from shardwise.data.files.classes import MEDIA

_FILE = r"((file|image|img|video|clip)(name|file)?|name|.*(path|filename))s?"
_SAMPLE = r"(image|img|video|clip)?(file)?(path|name)?s?"
_SAMPLE_ID = r"(image|img|video|clip)id"
_LABEL = r"label(s|id|idx|index)?"
_CLASS = r"(label|class|target|category)(s|es|id|idx|index)?"
_UNITS = {"timestamps": "(t|time|timestamp|s|secs?|seconds)?", "frames": "(frame|idx|index)?"}
_BOUNDS = {"start": "(start|begin|from)", "end": "(end|stop|to)"}
_NO_BOUND = r"|unnamed\d*|.*id|index|fps|width|height|split|fold|(n|num)frames"
_MOST_QUOTED = 8

NUMBER = re.compile(r"[+-]?(\d{1,18}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


class BadLine(Exception):
    """Its text is the cause. Whoever catches it knows the file and the line."""


class Header:
    """`unit` is that of start and end, in a list that may have them. `chosen` is the user's `columns=`."""

    def __init__(self, cells: list[str], unit: str | None, chosen: Sequence[str] | None) -> None:
        self.cells, self._unit, self._is_chosen = cells, unit, chosen is not None
        self._titles = list(map(_plain, cells))
        self._bounds: dict[str, list[int]] = {}
        # For each role, the columns that may have it.
        if chosen is not None:
            self._files, self._labels, *bounds = (
                [column for column, cell in enumerate(cells) if cell == title]
                or self._titled(re.escape(_plain(title) or title))
                for title in chosen
            )
            self._bounds = dict(zip(_BOUNDS, bounds, strict=False))
            return
        self._files = self._titled(_FILE)
        # Beside other columns, y is as often a coordinate.
        self._labels = self._titled(_LABEL) or self._titled(_CLASS) or self._titled("y") * (len(cells) == 2)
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

    @functools.cached_property
    def is_usual(self) -> bool:
        """Whether it says no more than `name label [start [end]]`."""
        roles = [self._files or [0], self._labels, *self._bounds.values()]
        if self._is_chosen and self._unit:  # Numbers without a title would be taken for start and end.
            return False
        return roles == [[column] for column in range(len(self.cells))]

    def fields(self, row: list[str], is_file: Callable[[str], object]) -> list[str]:
        """The name, the label, and start and end as far as the row has them."""
        if any(row[len(self.cells) :]):
            raise BadLine(
                f"it has more fields than the header's {len(self.cells)}. Put a name that holds the "
                "separator in quotes, or give each column a title."
            )
        row = row + [""] * (len(self.cells) - len(row))
        roles = {"name": self._file_columns(row, is_file), "label": self._label_columns(row), **self._bounds}
        for role, columns in roles.items():
            if len(columns) != 1:
                raise self.doubt(role, columns)
        used = [columns[0] for columns in roles.values()]
        if self._unit and not self._is_chosen and len(self._bounds) < len(_BOUNDS):
            self._check_for_other_bounds(row, used)
        fields = [row[column] for column in used]
        while len(fields) > 2 and not fields[-1]:
            fields.pop()
        return fields

    def may_end_after(self, count: int) -> bool:
        """Between blanks an empty field cannot be seen, so only a last start and end may be left out."""
        optional = [columns[0] for columns in self._bounds.values()]
        return all(column in optional for column in range(count, len(self.cells)))

    def doubt(self, role: str, columns: Sequence[int] = ()) -> BadLine:
        found = (
            f"the {role} may be {self._listed(columns, ' or ')}"
            if columns
            else f"no column is surely the {role}"
        )
        if self._is_chosen:
            return BadLine(f"{found}. Give those columns different titles.")
        return BadLine(f"{found}. {self._remedy()}")

    def _remedy(self) -> str:
        form = "name, label[, start[, end]]" if self._unit else "name, label"
        return (
            f"The columns are {self._listed(range(len(self.cells)))}. Pass their titles as columns=({form})."
        )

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
            numbers = [column for column in self._labels if NUMBER.fullmatch(row[column])]
            if len(numbers) == 1 and all(row[column] for column in self._labels):
                self._labels = numbers
        return self._labels

    def _check_for_other_bounds(self, row: list[str], used: list[int]) -> None:
        """A column of numbers may be a start or an end by another title, or in another unit."""
        for column, cell in enumerate(row):
            is_known = column in used or re.fullmatch(f"{_NO_BOUND}|{_CLASS}", self._titles[column])
            if not is_known and re.fullmatch(r"[\d.,:]*\d", cell):
                raise BadLine(
                    f"the column {quoted(self.cells[column])} would be ignored. {self._remedy()} "
                    f"Start and end must be in the unit of file_list_format={self._unit!r}."
                )

    def _titled(self, pattern: str) -> list[int]:
        return [column for column, title in enumerate(self._titles) if re.fullmatch(pattern, title)]

    def _listed(self, columns: Iterable[int], joint: str = ", ") -> str:
        return listed([self.cells[column] for column in columns], joint)


def listed(titles: Sequence[str], joint: str = ", ") -> str:
    rest = len(titles) - _MOST_QUOTED
    return joint.join(map(quoted, titles[:_MOST_QUOTED])) + (f" and {rest:,} more" if rest > 0 else "")


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _is_media(cell: str) -> bool:
    stem, _, extension = cell.rpartition(".")
    return bool(stem) and extension.lower() in MEDIA and "://" not in stem
