"""A safe shield behind any other, whose guarantee the pair then has."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crackworld import InputError
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.claims import claim_of
from shields_formal.runtime.episodes import Batch
from shields_formal.runtime.masking import draw_rows, episode_keys
from shields_formal.shield import Shield, require_shield, same_model


class BackedShield(Shield):
    """`front` decides first, and `back` has the last word. To `back`, `front` is part of the agent.

    A distribution goes through `front`, and its answer through `back`. A drawn action passes if
    both shields pass it; where they have no action in common, those of `back` pass. A blocked one
    gets the replacement of `front` if that passes, and otherwise a uniform draw among the passing.

    Args:
        front: Any shield, such as one made from a critic.
        back: A shield for the same model whose guarantee is `safe`.
    """

    def __init__(self, front: Shield, back: Shield) -> None:
        require_shield(front)
        require_shield(back)
        if claim_of(back).kind != "safe":
            raise InputError(
                f"Only a safe shield can back another, and the guarantee of this {back.kind} "
                f"shield is {back.guarantee!r}. Take classical, budget or tailored."
            )
        if not same_model(front.mdp, back.mdp):
            raise InputError("These shields are for different models.")
        self.front, self.back, self.mdp = front, back, back.mdp
        self.kind = f"{front.kind} backed by {back.kind}"
        self.guarantee, self.risk = back.guarantee, back.risk
        self.learns = front.learns or back.learns
        built_for = (back.proposals, front.proposals)
        self.proposals = (
            "distribution" if "distribution" in built_for else built_for[0] or built_for[1]
        )
        certified = {k: v for k, v in back.details.items() if k.startswith("certified")}
        self.details: Mapping[str, Any] = {
            k: v for k, v in front.details.items() if k == "threshold"
        } | certified

    @property
    def averages_own_draws(self) -> bool:
        return self.back.averages_own_draws

    def batch(self, states: ArrayLike, seed: int | None = None) -> Batch:
        return _BackedBatch(self, states, seed)

    def __copy__(self) -> BackedShield:
        return BackedShield(copy(self.front), copy(self.back))

    def __repr__(self) -> str:
        return f"BackedShield({self.front!r}, {self.back!r})"


def shared_actions(front: Mask, back: Mask) -> Mask:
    """The drawn actions that a pair passes. `open_actions` is the same in the step kernel."""
    both = front & back
    return np.where(both.any(axis=-1, keepdims=True), both, back)


class _BackedBatch(Batch):
    def __init__(self, shield: BackedShield, states: ArrayLike, seed: int | None) -> None:
        # Each shield gets its own seed: `back` must not draw what `front` drew.
        own = None if seed is None else int(episode_keys(seed, "back", 1)[0] >> np.uint64(1))
        self._front, self._back = shield.front.batch(states, seed), shield.back.batch(states, own)
        self.mdp, self._count = shield.mdp, np.size(states)
        self._any_successor = bool(claim_of(shield).steps)
        self._keys, self._steps = episode_keys(own, "pair", self._count), np.zeros(self._count, int)

    @property
    def states(self) -> Ints:
        return self._back.states

    @property
    def risk_budget(self) -> Floats | None:
        return self._back.risk_budget

    def mask(self, rows: ArrayLike | None = None) -> Mask:
        return shared_actions(self._front.mask(rows), self._back.mask(rows))

    def query(self, proposals: ArrayLike, rows: ArrayLike | None = None) -> tuple[Floats, Mask]:
        offered, stopped = self._front.query(proposals, rows)
        played, blocked = self._back.query(offered, rows)
        return played, stopped | blocked

    def choose(self, actions: ArrayLike, rows: ArrayLike | None = None) -> Ints:
        episodes, drawn = self._rows(rows, actions)
        offered, mask, each = (
            self._front.choose(drawn, rows),
            self.mask(rows),
            np.arange(len(drawn)),
        )
        evenly = mask / np.maximum(mask.sum(axis=1, keepdims=True), 1)
        redrawn = draw_rows(evenly, self._keys[episodes], self._steps[episodes])
        offered = np.where(mask[each, offered], offered, redrawn)
        return self._back.choose(np.where(mask[each, drawn], drawn, offered), rows)

    def overrule(self, actions: ArrayLike, rows: ArrayLike | None = None) -> None:
        self._back.overrule(actions, rows)

    def advance(
        self,
        actions: ArrayLike,
        states: ArrayLike,
        rows: ArrayLike | None = None,
        *,
        check: bool = True,
    ) -> None:
        self._back.advance(actions, states, rows, check=check)
        self._front.overrule(actions, rows)
        self._front.advance(actions, states, rows, check=check and not self._any_successor)
        self._steps[self._rows(rows)[0]] += 1

    def end(self, rows: ArrayLike | None = None) -> None:
        self._front.end(rows)
        self._back.end(rows)
