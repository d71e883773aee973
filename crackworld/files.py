"""Reading users' text, and writing files so that a failure loses nothing."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crackworld.errors import InputError

StrPath = str | os.PathLike[str]


def read_text(path: StrPath) -> str:
    """Read a UTF-8 file, with or without a byte-order mark, and with any line ending."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` if the block succeeds."""
    path = Path(path)
    temporary = path.parent / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")
