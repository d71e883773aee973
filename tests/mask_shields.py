"""Users' shields on random models, for the tests of masks, checks and failure paths."""

import numpy as np
from hypothesis import settings

from shields_formal import MaskShield, Shield, shield_from_mask

MODES, STEPS = ("distribution", "action", "masked"), 4
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


class Tables(MaskShield):
    """The memory is the last action, and picks one of the masks [memory, state, action]."""

    def __init__(self, mdp, masks):
        self.mdp, self.masks = mdp, masks

    def first_memory(self, state):
        return 0

    def allowed(self, state, memory):
        return self.masks[memory, state]

    def next_memory(self, memory, state, action, next_state):
        return action % len(self.masks)


class Opaque(Shield):
    """Hides what a shield is made of, so that only its `batch` can serve."""

    def __init__(self, inner):
        self.mdp, self.batch, self.proposals = inner.mdp, inner.batch, inner.proposals
        self.guarantee, self.risk = inner.guarantee, inner.risk

    def batch(self, states, seed=None):
        raise AssertionError


def random_masks(model, seed, memories):
    rng = np.random.default_rng(seed)
    masks = (rng.random((memories, *model.enabled.shape)) < 0.5) & model.enabled
    masks |= model.hot[model.enabled.argmax(axis=1)].astype(bool) & ~masks.any(axis=2)[..., None]
    masks[:, model.absorbing] = model.enabled[model.absorbing]
    return masks


def front_of(model, masks):
    return shield_from_mask(model.mdp, masks[0]) if len(masks) == 1 else Tables(model.mdp, masks)


class Lax(MaskShield):
    guarantee, risk = "safe", 0.2

    def allowed(self, state, memory):
        return [True, True]
