"""The likeliest way to fail under a shield, against a search in plain Python."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mask_shields import front_of, random_masks, seeded
from shield_oracle import detour, random_model

from shields_formal import failure_path, make_shield

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


@seeded
@given(st.integers(0, 15), st.integers(0, 99), st.integers(1, 3))
def test_the_failure_path_is_the_likeliest_that_passes(number, seed, memories):
    model = random_model(number)
    masks = random_masks(model, seed, memories)
    best = {(s, 0): model.start[s] for s in model.starts}
    for _ in range(model.n * memories):
        for (s, memory), chance in list(best.items()):
            for action, to, p in [] if model.bad[s] else model.steps_from(s, masks[memory, s]):
                key = to, action % memories
                best[key] = max(best.get(key, 0), chance * p)
    likeliest = max([p for (s, _), p in best.items() if model.bad[s]], default=None)
    path = failure_path(front_of(model, masks))
    assert (path and path.probability) == pytest.approx(likeliest)
    if path:
        chance, memory = model.start[path.states[0]], 0
        for s, name, to in zip(path.states, path.actions, path.states[1:], strict=False):
            action = model.mdp.actions.index(name)
            chance, memory = (
                chance * masks[memory, s, action] * model.p[s, action, to],
                action % memories,
            )
        assert chance == pytest.approx(likeliest) and model.bad[path.states[-1]]


def test_the_failure_path_of_a_shield_that_is_no_table():
    path = failure_path(make_shield(detour().mdp, "delta-plus", 0.3))  # the .5 gamble is blocked
    assert (path.states, path.probability) == ((0, 1, 4), pytest.approx(0.25))
    assert str(path).splitlines() == [
        f"state 0: {path.actions[0]}",
        f"state 1: {path.actions[1]}",
        "state 4: bad",
    ]
    assert [path.mdp.actions.index(name) for name in path.actions] == [0, 1]
