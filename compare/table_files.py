"""Tables as people save them, CSV or NPZ: columns by name, and errors that name the line."""

import csv
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from crackworld import InputError
from crackworld.files import StrPath, read_text
from mdp_export.limits import require_memory
from mdp_export.mdp import Floats, Ints, Mask

MAX_BYTES = 2_000_000_000
HEADER_WITHIN = 50
"""The header is among this many first lines."""
DELIMITERS = ",;\t| "


class Table:
    """Columns of equal length. `place(row)` says where a row stands in its file.

    The `doubtful` marks might separate decimals or thousands, as in 1,250.
    """

    def __init__(
        self,
        source: str,
        columns: Iterable[tuple[Any, Any]],
        place: Callable[[int], str] = "row {}".format,
        doubtful: str = ",",
    ) -> None:
        self.source, self.place = source, place
        self._ambiguous = re.compile(rf"[1-9]\d{{0,2}}[{doubtful}]\d{{3}}")
        self.columns = [(str(name).strip(), np.asarray(values)) for name, values in columns]
        self.used: set[str] = set()

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self.source}, {self.place(row)}: {problem}")

    def check(self, wrong: Mask, problem: Callable[[int], str]) -> None:
        """Refuse the first `wrong` row."""
        if wrong.any():
            self.refuse(int(wrong.argmax()), problem(int(wrong.argmax())))

    def _matches(self, name: str) -> list[NDArray[Any]]:
        exact = [values for key, values in self.columns if key == name]
        return exact or [values for key, values in self.columns if key.lower() == name.lower()]

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def missing(self, what: str) -> NoReturn:
        found = ", ".join(name for name, _ in self.columns if name)
        raise InputError(f"{self.source} needs {what}. Its columns are: {found}.")

    def column(self, name: str) -> NDArray[Any]:
        """A column's cells, found in any letter case."""
        matches = self._matches(name)
        if not matches:
            self.missing(f"a column {name}")
        if len(matches) > 1:
            raise InputError(f"{self.source} has the column {name} twice.")
        cells = matches[0]
        if cells.ndim != 1 or not cells.size:
            raise InputError(f"{self.source}: {name} needs a value a row, got shape {cells.shape}.")
        for other in self.used:
            if (length := len(self._matches(other)[0])) != len(cells):
                raise InputError(
                    f"{self.source}: {name} has {len(cells):,} rows, but {other} has {length:,}."
                )
        self.used.add(name)
        return cells

    def decoded(self, name: str, decode: Callable[[str], float]) -> Floats:
        """A column with `decode` applied once to each distinct text. It raises `ValueError`."""
        import pandas as pd

        codes, cells = pd.factorize(self.column(name))
        self.check(codes < 0, lambda _: f"{name} is empty.")
        values = np.empty(len(cells))
        for code, cell in enumerate(cells.tolist()):
            text = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
            try:
                values[code] = decode(text)
            except ValueError as error:
                self.refuse(int((codes == code).argmax()), f"{name} is {text!r}, {error}")
        return values[codes]

    def numbers(self, name: str) -> Floats:
        """A column of finite numbers. True and false count as 1 and 0."""
        cells = self.column(name)
        numeric = cells.dtype.kind in "biuf"
        values = (
            cells.astype(np.float64, copy=False) if numeric else self.decoded(name, self._number)
        )
        self.check(~np.isfinite(values), lambda _: f"{name} is empty or not a finite number.")
        return values

    def whole(self, name: str, top: int) -> Ints:
        """A column of whole numbers from 0 to `top`."""
        values = self.numbers(name)
        self.check(
            (values != np.rint(values)) | (values < 0) | (values > top),
            lambda row: f"{name} is a whole number from 0 to {top:,}, got {values[row]:.12g}.",
        )
        return values.astype(np.int64)

    def _number(self, text: str) -> float:
        if text.lower() in ("false", "true"):
            return float(text.lower() == "true")
        if self._ambiguous.fullmatch(text):
            raise ValueError("which may have decimals or thousands. Use no thousands separators.")
        try:
            return float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            raise ValueError("which is not a number.") from None


def read_arrays(path: StrPath) -> dict[str, NDArray[Any]]:
    """The arrays of an NPZ file, or the one array of an NPY file. Nothing is unpickled."""
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {Path(path).stem: content}
        with content:
            size = sum(member.file_size for member in content.zip.infolist())
            _check_size(path, size, 3)
            return {name: np.asarray(values) for name, values in content.items()}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is damaged, or holds Python objects. Save plain arrays with numpy.savez."
        ) from None


def holds_arrays(path: StrPath) -> bool:
    return Path(path).suffix.lower() in (".npz", ".npy")


def _check_size(path: StrPath, size: int, growth: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size / 1e9:.1f} GB; the limit is {MAX_BYTES / 1e9:g} GB.")
    require_memory(growth * size, f"Reading {path}")


def read_table(path: StrPath, known: Collection[str]) -> Table:
    """Read a CSV or NPZ file. A CSV's header is the early line with the most `known` names."""
    import pandas as pd

    if holds_arrays(path):
        return Table(str(path), read_arrays(path).items())
    if Path(path).is_file():
        _check_size(path, Path(path).stat().st_size, 8)
    text = read_text(path)
    skipped, delimiter, names = _header(text, {name.lower() for name in known}, path)
    body = "".join(text.split("\n", skipped)[skipped:]).encode()
    del text

    def records() -> Iterator[tuple[int, list[str]]]:
        lines = io.TextIOWrapper(io.BytesIO(body), "utf-8")
        reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        try:
            for cells in reader:
                yield skipped + line + 1, cells
                line = reader.line_num
        except csv.Error:
            raise InputError(f"{path}, line {skipped + line + 1}: a quote is left open.") from None

    def refuse_shape() -> NoReturn:
        line = skipped
        for line, cells in records():
            if any(cell.strip() for cell in cells[len(names) :]) or len(cells) > width:
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells, but the header has {len(names)}. "
                    "With decimal commas, separate the cells by semicolons."
                )
        raise InputError(f"{path}, line {line}: a quote is left open.")

    # pandas would take the surplus of a wide first row for an index, and shift every column.
    width = max([len(names) + 1, *(len(cells) for _, cells in itertools.islice(records(), 5))])
    commas = delimiter != "," and b"," in body and re.search(rb",\d", body)
    mixed = commas and re.search(rb"\.\d", body)
    try:
        frame = pd.read_csv(
            io.BytesIO(body or b"\n"),
            sep=delimiter,
            decimal="," if commas else ".",
            dtype=object if mixed else None,
            header=None,
            names=range(width),
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError:
        refuse_shape()
    filled = frame.notna().to_numpy()
    if filled[:, len(names) :].any():
        refuse_shape()
    rows = np.flatnonzero(filled.any(axis=1))
    if not len(rows):
        raise InputError(f"{path} has a header, but no rows.")

    def place(row: int) -> str:
        return f"line {next(itertools.islice(records(), rows[row], None))[0]}"

    columns = ((name, frame[i].to_numpy()[rows]) for i, name in enumerate(names))
    return Table(str(path), columns, place, ".," if mixed else ",")


def _header(text: str, known: set[str], path: StrPath) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names."""
    best: tuple[int, str, list[str]] = (0, "", [])
    most = 0
    for number, line in enumerate(text[:100_000].split("\n")[:HEADER_WITHIN], start=1):
        for delimiter in DELIMITERS:
            # numpy.savetxt puts "# " before a header.
            cells = csv.reader([line.lstrip("#")], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip() for name in next(cells)]
            if (count := len(known & {name.lower() for name in names})) > most:
                best, most = (number, delimiter, names), count
    if not most:
        raise InputError(f"{path} has no header line with the columns {', '.join(sorted(known))}.")
    return best
