"""Any task by its name on the command line."""

import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from crackworld import SCENARIOS, InputError, make_world, scenario_settings
from crackworld.files import StrPath
from crackworld.rules import Rounding
from crackworld.settings import suggestion
from mdp_export.checks import Bad
from mdp_export.gym_tables import from_gymnasium
from mdp_export.lattice import CrackworldMDP
from mdp_export.mdp import MDP
from mdp_export.model_files import FORMATS, Constants, load_model, parse_constants

TASKS = ("corridor", "dpm", "drone", "drone-b")
"""The benchmarks of Heck et al."""


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def load_task(
    task: StrPath,
    bad: Bad = "bad",
    constants: Constants = None,
    *,
    settings: Mapping[str, Any] | None = None,
    rounding: Rounding | None = None,
    allow_deadlocks: bool = False,
) -> MDP:
    """The MDP of one of `TASKS`, a scenario, a `.map` file, a model file or `gym:ENV_ID`.

    `settings` are Crackworld's; `constants` are a model file's, or the arguments of `gym.make`.
    """
    text = str(task)
    key, suffix = text.strip().lower().replace("_", "-"), Path(text).suffix.lower()
    if key.startswith("gym:"):
        if settings:
            raise InputError("Give an environment's arguments with --const, not --set.")
        arguments = constants
        if not isinstance(arguments, Mapping):
            arguments = {name: _literal(v) for name, v in parse_constants(constants).items()}
        return from_gymnasium(text.strip()[4:], bad, **arguments)
    if key.replace("-", "_") in SCENARIOS or suffix == ".map":
        if constants:
            raise InputError("Crackworld has no constants. Change its settings with --set.")
        if not (isinstance(bad, str) and bad == "bad"):
            raise InputError("Crackworld's bad states are fixed: an empty battery or full damage.")
        scenario, map = ("default", task) if suffix == ".map" else (key, None)
        scenario_settings(scenario, **settings or {})  # so that a key `map` is named as unknown
        return CrackworldMDP(make_world(scenario, map, **settings or {}), rounding)
    if settings:
        raise InputError(f"Settings are for Crackworld. Give {text}'s own with --const.")
    if key in TASKS:
        source = resources.files("mdp_export") / "tasks" / f"{key.replace('-', '_')}.prism"
        with resources.as_file(source) as path:
            mdp = load_model(path, bad, constants)
        mdp.name = key
        return mdp
    if suffix in FORMATS:
        return load_model(task, bad, constants, allow_deadlocks=allow_deadlocks)
    raise InputError(
        f"Unknown task {text!r}. {suggestion(key, [*TASKS, *SCENARIOS])} A task may also be "
        f"gym:ENV_ID, or a file whose name ends in .map, {', '.join(FORMATS)}."
    )
