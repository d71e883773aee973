"""A user's PRISM or JANI program, prepared for Storm."""

from typing import NamedTuple

OWN = "__own"
"""Ends a name of the user's that Storm keeps for itself, while Storm has the model."""
COMMAND = "unlabelled__command_"
"""Marks where an unlabelled choice comes from: in PRISM as a label, and in JANI as a reward."""
STORMS_NAMES = {"init", "deadlock", "out_of_bounds", "unexplored", "_OutOfBoundsBit"}


class Shared(NamedTuple):
    """The unlabelled PRISM commands that Storm knows by one label, which may be the empty one."""

    label: str
    variable: str | None
    commands: list[tuple[int, str]]
    """In rising order, the variable's values, each with the mark of the command that needs it."""


class Prepared(NamedTuple):
    text: str
    """What Storm builds."""
    as_written: str
    """The same with the user's own expressions, for Storm to quote in an error."""
    facts: dict[str, object]
    """What the model that Storm builds does not say, under the names of `formats.notes`."""
