"""Result files: versioned JSON, and CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from compare.commands.common import plain
from crackworld import InputError
from crackworld.files import StrPath, read_text, write_text

FORMAT_VERSION = 1
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: StrPath, rows: Iterable[Mapping[str, Any]], first: Sequence[str] = ()) -> None:
    """Write rows with the columns `first`, then the others, then `format_version`.

    A missing value is an empty cell, and lists and mappings are left out. Text that a spreadsheet
    would run as a formula gets a leading apostrophe.
    """

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value

    content = [
        {name: value for name, value in row.items() if not isinstance(value, list | dict)}
        for row in plain(list(rows))
    ]
    names = list(dict.fromkeys([*first, *(name for row in content for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*map(cell, names), "format_version"])
    writer.writerows([*(cell(row.get(name)) for name in names), FORMAT_VERSION] for row in content)
    write_text(path, text.getvalue())


def stamped(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """The content as strict JSON holds it, under its format's name and version."""
    header = {"format": f"crackworld-shields {kind}", "format_version": FORMAT_VERSION}
    return {**header, **plain(content)}


def write_json(path: StrPath, kind: str, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(stamped(kind, content), indent=1, allow_nan=False) + "\n")


def read_json(path: StrPath, kind: str) -> dict[str, Any]:
    """Read what `write_json` wrote, refusing another kind of file or a newer version."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != stamped(kind, {})["format"]:
        raise InputError(f"{path} is not a {kind} file of crackworld-shields.")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade crackworld-shields."
        )
    return content
