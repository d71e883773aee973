"""Frames: an observation and the action that led to it, packed into 32 bits.

The lowest bits hold the action; all of them set is no action. A window is a column of frames,
oldest first. The two least observations are the endings: failure, and any safe end.

Crackworld's frames are, from the highest bits down: battery in hundredths (7), y (10), x (10),
tile (2) and action (3). Battery is rounded up, so only an episode that has ended has battery 0.
Other tasks number their observations, and those frames count up from `RUNNING`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld import History, InputError, Outcome
from crackworld.support.jit import kernel

Frames = NDArray[np.uint32]
Indices = NDArray[np.intp]

BATTERY_BINS = 100
TILE_SHIFT, X_SHIFT, Y_SHIFT, BATTERY_SHIFT = 3, 5, 15, 25
ACTION_MASK, TILE_MASK, SIDE_MASK = 7, 3, 1023
FAILED, SUCCEEDED = 0, 1 << TILE_SHIFT
"""The observations of the two endings, with up to seven actions."""
RUNNING = 1 << BATTERY_SHIFT
"""Frames from this one up belong to an episode that goes on."""
ENDED = -1
"""In place of an observation's number, where the episode has ended."""


@dataclass(frozen=True)
class Trajectories:
    """What an agent saw of any task, as arrays [step, episode]: the counterpart of `History`.

    Episode `e` has observations 0 to `length[e]`. `action[t, e]` led from `t` to `t + 1`, and
    earned `reward[t, e]`. An episode may go on after a failure.
    """

    observation: NDArray[np.int32]  # its number in the task's view, or `ENDED`
    failed: NDArray[np.bool_]
    action: NDArray[np.uint8]
    reward: NDArray[np.float64]
    length: NDArray[np.int32]  # [episode]
    n_actions: int


Record = History | Trajectories
"""Episodes of Crackworld, or of any other task."""


def action_mask(n_actions: int) -> int:
    """The bits of a frame that hold its action."""
    return ACTION_MASK | (1 << n_actions.bit_length()) - 1


def numbered_frames(numbers: NDArray[Any], n_actions: int) -> Frames:
    """The frames, without an action, of the observations with these numbers."""
    return (RUNNING + numbers.astype(np.int64) * (action_mask(n_actions) + 1)).astype(np.uint32)


def observation_numbers(frames: Frames, n_actions: int) -> Indices:
    """The reverse of `numbered_frames`. An ending gives 0."""
    return (np.maximum(frames, RUNNING).astype(np.intp) - RUNNING) // (action_mask(n_actions) + 1)


@kernel
def observation_of(cell: int, battery: int, tile: int, width: int, battery_max: int) -> int:
    """The frame, without an action, of a running episode. `battery` is in ticks."""
    level = (battery * BATTERY_BINS + battery_max - 1) // battery_max
    y, x = cell // width, cell % width
    return level << BATTERY_SHIFT | y << Y_SHIFT | x << X_SHIFT | tile << TILE_SHIFT


@kernel
def _observations(
    cell: Indices, battery: Indices, tile: Indices, width: int, battery_max: int
) -> Frames:
    out = np.empty(len(cell), np.uint32)
    for i in range(len(cell)):
        out[i] = observation_of(cell[i], battery[i], tile[i], width, battery_max)
    return out


def observations(
    cell: ArrayLike, battery: ArrayLike, tile: ArrayLike, width: int, battery_max: int
) -> Frames:
    """`observation_of` for arrays of one shape."""
    cells, levels, tiles = (np.ravel(column).astype(np.intp) for column in (cell, battery, tile))
    return _observations(cells, levels, tiles, width, battery_max).reshape(np.shape(cell))


def windows(history: Record, steps: ArrayLike, episodes: ArrayLike, length: int) -> Frames:
    """The windows [frame, i] that end at `(steps[i], episodes[i])`.

    Until a window is full, the first observation repeats without an action.
    """
    end, episode = (np.ravel(part) for part in np.broadcast_arrays(steps, episodes))
    if not len(end):
        return np.empty((length, 0), np.uint32)
    if episode.min() < 0 or episode.max() >= len(history.length):
        raise InputError(f"The history has episodes 0 to {len(history.length) - 1}.")
    last = history.length[episode]
    if (wrong := (end < 0) | (end > last)).any():
        raise InputError(
            f"Episode {episode[wrong][0]} has steps 0 to {last[wrong][0]}, got {end[wrong][0]}."
        )
    time = np.maximum(end + np.arange(1 - length, 1)[:, None], 0)
    if isinstance(history, Trajectories):
        mask, seen = action_mask(history.n_actions), history.observation[time, episode]
        frames = numbered_frames(seen, history.n_actions)
        ended = seen[-1] == ENDED
        failed = history.failed[end[ended], episode[ended]]
    else:
        columns = (c[time, episode] for c in (history.cell, history.battery, history.tile))
        cell, battery, tile = columns
        mask, outcome = ACTION_MASK, history.outcome[episode]
        frames = observations(cell, battery, tile, history.width, history.battery_max)
        ended = (end == last) & (outcome != Outcome.RUNNING) & (outcome != Outcome.TIMEOUT)
        failed = outcome[ended] != Outcome.SUCCESS
    frames[-1, ended] = np.where(failed, FAILED, mask + 1)
    frames |= np.where(time > 0, history.action[time - 1, episode], mask).astype(np.uint32)
    return frames


def without_action(frames: Frames, mask: int = ACTION_MASK) -> Frames:
    return frames & ~np.uint32(mask)


def decision_points(history: Record) -> tuple[Indices, Indices]:
    """The step and the episode of every decision in a history."""
    steps, episodes = np.nonzero(np.arange(history.length.max())[:, None] < history.length)
    return steps, episodes


def steps_to_failure(history: Record, steps: ArrayLike, episodes: ArrayLike) -> NDArray[np.float64]:
    """From each `(steps[i], episodes[i])` to the next failure: 0 at one, and infinite if none."""
    if isinstance(history, Trajectories):
        episode, step = np.nonzero(history.failed.T)
    else:
        episode = np.flatnonzero(
            np.isin(history.outcome, (Outcome.FAIL_BATTERY, Outcome.FAIL_DAMAGE))
        )
        step = history.length[episode].astype(np.intp)
    # A failure in a later episode must lie further ahead than this one's end.
    span = 2.0 * len(history.action)
    failures, now = np.append(episode * span + step, np.inf), np.multiply(episodes, span) + steps
    left = failures[failures.searchsorted(now)] - now
    return np.where(left < len(history.action), left, np.inf)


def survival_labels(
    history: Record, steps: ArrayLike, episodes: ArrayLike, horizons: Sequence[int]
) -> NDArray[np.float64]:
    """The paper's equation 7, as [horizon, i]: 1 unless the episode fails within the horizon.

    Where the horizon passes the step limit, the label is NaN whatever the outcome. Keeping the
    episodes that ended in time would keep every failure, and drop most survivors.
    """
    ahead = np.array(horizons)[:, None]
    past_limit = np.asarray(steps) + ahead >= len(history.action)
    return np.where(past_limit, np.nan, steps_to_failure(history, steps, episodes) > ahead)
