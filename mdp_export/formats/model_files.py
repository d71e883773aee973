"""Model files: PRISM, JANI and DRN through Storm, and UMB directly."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from crackworld.settings import suggestion
from crackworld.support.errors import InputError, ResourceError
from crackworld.support.files import StrPath, read_text
from mdp_export import limits
from mdp_export.formats.choice_names import name_commands
from mdp_export.formats.drn import check_drn, read_variables, reward_names
from mdp_export.formats.notes import Notes, find_notes
from mdp_export.formats.properties import find_property
from mdp_export.formats.questions import Sets, end_at
from mdp_export.formats.umb_reader import read_umb
from mdp_export.importing.checks import (
    Bad,
    Draft,
    ModelWarning,
    bad_states,
    check_rows,
    name_actions,
    parse_bad,
)
from mdp_export.importing.copies import with_bad
from mdp_export.mdp import MDP, Floats, Mask
from mdp_export.storm.process import StormError, call, storm_folder
from mdp_export.storm.worker.arithmetic import TWIN
from mdp_export.storm.worker.program import COMMAND, OWN

FORMATS = {".prism": "prism", ".pm": "prism", ".nm": "prism", ".pomdp": "prism"}
FORMATS |= {".jani": "jani", ".drn": "drn", ".umb": "umb"}
PROGRAMS = ("prism", "jani")
BYTES_PER_STATE = 600
"""About what Storm takes to build a state with a few transitions."""

Constants = Mapping[str, Any] | Iterable[str] | str | None
"""`{"N": 3}`, `["N=3", "p=0.5"]` or `"N=3,p=0.5"`."""


def model_format(file: Path) -> str:
    if file.suffix.lower() not in FORMATS:
        raise InputError(f"A model file's name ends in one of {', '.join(FORMATS)}; got {file}.")
    return FORMATS[file.suffix.lower()]


def parse_constants(constants: Constants) -> dict[str, str]:
    """Constants by name, with values as a model file would spell them."""
    if isinstance(constants, Mapping):
        constants = [f"{name}={value}" for name, value in constants.items()]
    texts = [constants] if isinstance(constants, str) else list(constants or ())
    values: dict[str, str] = {}
    for text in texts:
        for item in re.split(r",(?![^=]*[\])])", text):  # but not inside a list
            name, _, value = (part.strip() for part in item.partition("="))
            if not name or not value:
                raise InputError(f"A constant is NAME=VALUE, with a decimal point, got {text!r}.")
            if name in values:
                raise InputError(f"The constant {name} is given twice.")
            values[name] = value.lower() if value.lower() in ("true", "false") else value
    return values


def load_model(
    path: StrPath,
    bad: Bad = "bad",
    constants: Constants = None,
    *,
    goal: str | None = None,
    property: str | None = None,
    props: StrPath | None = None,
    reward: str | None = None,
    allow_deadlocks: bool = False,
) -> MDP:
    """Read and check a PRISM, JANI, DRN or UMB file. States keep Storm's numbers.

    A POMDP gives its underlying MDP, with a warning and `partially_observable` set.

    Args:
        path: The file, whose suffix gives the format.
        bad: A label, an expression such as `'s=5 & !"done"'`, state numbers, a mask, or a
            condition on transitions.
        constants: Values for the constants that the file leaves open.
        goal: A label or an expression. The episode ends safely there, unless the state is bad.
        property: The name of a reachability or until property, which gives `bad` and `goal`.
            `read_property` has its horizon and policy.
        props: The PRISM properties file that holds it, unless it is a JANI model's own.
        reward: The reward that agents, returns and a condition in `bad` use. It comes first in
            `mdp.rewards`. By default it is the first that the file declares.
        allow_deadlocks: Let a state in which no command is enabled stay there for ever. Otherwise
            such a state is refused, unless it is bad or a goal. With a `property` it stays, as in
            PRISM, and you get a warning.
    """
    file = Path(path)
    kind, values = model_format(file), parse_constants(constants)
    if props is not None and property is None:
        raise InputError(f"Say which property of {props} to use, with --property.")
    if property is not None and (goal is not None or not (isinstance(bad, str) and bad == "bad")):
        raise InputError("A property says what is bad and what is a goal. Drop --bad and --goal.")
    asked = None if property is None else find_property(file, kind, str(property), props, values)
    own = asked.definitions if asked else {}
    open_here = {name: v for name, v in values.items() if own.get(name, ()) is not None}
    if open_here and kind not in PROGRAMS:
        raise InputError(f"{file} is an explicit model, which has no constants to set.")
    draft = read_umb(file, file.name) if kind == "umb" else _through_storm(file, kind, open_here)
    # Storm adds a variable, a label and a state for updates out of range.
    added = draft.variables.pop("_OutOfBoundsBit", None) is not None
    outside = draft.labels.pop("out_of_bounds", None) if added else None
    stuck = _take_from_storm(draft) if kind in PROGRAMS else np.zeros(draft.n_states, bool)
    check_rows(draft)
    if outside is not None and outside.any():
        draft.refuse_entry(
            int(outside[draft.target].argmax()),
            "takes a variable out of its range, or to a fraction. Widen the range, add a guard, "
            "or round with floor.",
        )
    if reward is not None:
        check_reward(file.name, reward, draft.rewards)
        draft.rewards = {reward: draft.rewards[reward]} | draft.rewards
    if kind in PROGRAMS and callable(parse_bad(draft, bad)):
        for parts in draft.rewards.values():
            parts |= {part: _as_written(paid) for part, paid in parts.items()}
    sets = Sets(draft, file, kind, values)
    if asked:
        ends: Bad | None
        bad, ends = sets.of(asked)
    else:
        bad, ends = sets.named(bad, "--bad"), None if goal is None else sets.named(goal, "--goal")
    if ends is not None:
        bad = bad if callable(parse_bad(draft, bad)) else bad_states(draft, bad)  # it may be "goal"
        stuck = stuck & ~end_at(draft, ends, bad)
    if not allow_deadlocks:
        _check_deadlocks(draft, stuck & ~bad_states(draft, bad), refuse=not asked)
    name_actions(draft)
    return with_bad(draft, bad)


def _check_deadlocks(d: Draft, stuck: Mask, *, refuse: bool) -> None:
    if stuck.any() and refuse:
        d.refuse_state(
            int(stuck.argmax()),
            "is a deadlock: no action is enabled. If the episode ends there, add a self-loop "
            "such as `[done] GUARD -> true;`, or allow deadlocks (--allow-deadlocks).",
        )
    if stuck.any():
        message = f"{d.name} has {stuck.sum():,} deadlock states. As in PRISM, each stays as it is."
        warnings.warn(message, ModelWarning, stacklevel=3)


def check_reward(model: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = suggestion(name, known) if known else "It has no rewards at all."
        raise InputError(f"{model} has no reward {name!r} (--reward). {hint}")


def _as_written(rewards: Floats) -> Floats:
    """Storm rounds the decimal 0.4 down, and `reward>=0.4` would then be false."""
    values, which = np.unique(rewards, return_inverse=True)
    short = np.array([float(f"{value:.13g}") for value in values])
    return np.asarray(np.where(np.isclose(short, values, rtol=1e-15, atol=0), short, values)[which])


def _through_storm(file: Path, kind: str, constants: dict[str, str]) -> Draft:
    text = read_text(file)
    if not text.strip():
        raise InputError(f"{file} is empty.")
    notes, commented = find_notes(text, file.name), {}
    if kind == "drn":
        check_drn(text, file.name)
        commented, notes.rewards = read_variables(text), reward_names(text)
    with storm_folder() as folder, ThreadPoolExecutor(1) as meanwhile:
        meanwhile.submit(import_module, "scipy.sparse.csgraph")  # for the checks; it takes 0.1 s
        # Storm cannot read a byte-order mark, so it gets a clean copy.
        source, built = folder / f"model.{kind}", folder / "model.umb"
        source.write_text(text, encoding="utf-8")
        del text
        facts = _convert(file, source, built, constants)
        draft = read_umb(built, file.name)
    draft.variables |= {name: v for name, v in commented.items() if len(v) == draft.n_states}
    if kind == "jani":  # its labels, rewards and single locations arrive as variables too
        draft.variables = {
            name: values
            for name, values in draft.variables.items()
            if name not in draft.labels | draft.rewards
            and (values.any() or not name.startswith("_loc_"))
        }
    if kind in PROGRAMS:
        name_commands(draft, facts.pop("commands", []), facts.pop("edges", []))
    Notes(**facts).restore(draft)
    notes.restore(draft)
    return draft


def _take_from_storm(draft: Draft) -> Mask:
    """Give a program's own names back, and return the deadlocks that Storm found in it."""
    stuck = draft.labels["deadlock"]
    if not stuck.any():
        del draft.labels["deadlock"]
    draft.actions = [name.removesuffix(OWN) for name in draft.actions]
    draft.averaged_rewards = {name.removesuffix(OWN) for name in draft.averaged_rewards}
    draft.labels, draft.rewards = _own_names(draft.labels), _own_names(draft.rewards)
    draft.variables = _own_names(draft.variables)
    return stuck


def _own_names(named: dict[str, Any]) -> dict[str, Any]:
    """Where both Storm and the user have a name, such as `deadlock`, the user's wins."""
    return {name.removesuffix(OWN): item for name, item in named.items() if name + OWN not in named}


def _convert(file: Path, source: Path, built: Path, constants: dict[str, str]) -> dict[str, Any]:
    fitting = limits.available_memory() // BYTES_PER_STATE
    most = min(limits.MAX_STATES, fitting)
    try:
        facts: dict[str, Any] | None = call(
            "convert", source=str(source), target=str(built), constants=constants, max_states=most
        )
    except StormError as error:
        message = str(error).replace(str(source), file.name).replace(OWN, "").replace(TWIN, "")
        message = re.sub(rf"\[\w+{COMMAND}\d+\]", "[]", message)
        raise StormError(f"{file}: {message}") from None
    if facts is None and most == fitting:
        raise ResourceError(f"{file} has more than the {most:,} states that the free memory holds.")
    if facts is None:
        raise InputError(f"{file} has more than {most:,} states, which is the limit.")
    return facts
