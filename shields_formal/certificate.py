"""Certificates of safety, and their check.

The check of each step shares no code with what builds or runs shields. It forgives rounding, so it
cannot vouch for the endless last stage, which must also lie above the proven least risk.
"""

from dataclasses import dataclass

import numpy as np

from crackworld import InputError
from crackworld.support.jit import as_written, inner
from mdp_export import MDP, Transitions
from mdp_export.mdp import Floats, Mask
from shields_formal.values.exact import MAX_HORIZON
from shields_formal.values.risks import least_risk

ROUNDING = 1e-12
"""The relative error forgiven in each step."""
UNDERFLOW = 1e-280
"""The absolute error forgiven in each step, to values that are too small for a double."""


class CertificateError(InputError):
    """A certificate proves nothing, or not enough."""


@dataclass(frozen=True, eq=False)
class Certificate:
    """An upper bound U on the risk, as `values[branch, stage, state]`.

    An episode follows one branch, drawn by `weights`. Each stage lasts `repeat` steps, and the
    last for ever. Before the last stage, U may rise in expectation by `allowance` a step, and the
    actions in `vetoes[branch, stage, action, state]` may not be played.
    """

    values: Floats
    weights: tuple[float, ...] = (1.0,)
    repeat: int = 1
    allowance: float = 0.0
    vetoes: Mask | None = None


def verify_certificate(mdp: MDP, certificate: Certificate, risk: float) -> float:
    """Check a certificate in one sweep, and return the bound on the risk that it proves.

    U must lie in [0, 1] and be 1 on bad states, every other state must have an action under which
    U does not rise, and the mean over the starts must be at most `risk`.

    A rise of `ROUNDING` × U is forgiven in each step. On a cycle of the last stage that could add
    up without end, so there U must also be at least the least risk, Vmin.

    Args:
        mdp: The model.
        certificate: U, for at most a million steps before its last stage.
        risk: The bound ν to prove.
    """
    values, weights = np.asarray(certificate.values, np.float64), np.array(certificate.weights)
    repeat, allowance = certificate.repeat, certificate.allowance
    if values.ndim != 3 or values.shape[::2] != (len(weights), mdp.n_states) or not values.size:
        raise CertificateError(
            f"A certificate has shape ({len(weights)}, stages, {mdp.n_states}), got {values.shape}."
        )
    whole = isinstance(repeat, int | np.integer) and repeat >= 1
    if not (weights.min() >= 0 and abs(weights.sum() - 1) <= ROUNDING and allowance >= 0 and whole):
        raise CertificateError("The certificate's weights, allowance or repeat are out of range.")
    last, vetoes = values.shape[1] - 1, certificate.vetoes
    if last * repeat > MAX_HORIZON:
        raise CertificateError(f"A certificate's last stage begins within {MAX_HORIZON:,} steps.")
    shape = (len(weights), last, mdp.n_actions, mdp.n_states)
    if vetoes is not None and vetoes.shape != shape:
        raise CertificateError(f"The certificate's vetoes need shape {shape}, got {vetoes.shape}.")
    for branch, stage in np.ndindex(values.shape[:2]):
        now, later = values[branch, stage], values[branch, min(stage + 1, last)]
        ahead, rise = now if repeat > 1 else later, allowance * (stage < last)
        barred = np.zeros(shape[2:], bool)
        if vetoes is not None and stage < last:
            barred |= vetoes[branch, stage]
        rises = np.ones(mdp.n_states, bool)
        _clear_rises(mdp.transitions, now, ahead, rise, barred, rises)
        faults = {
            "U is not between 0 and 1": ~((now >= 0) & (now <= 1)),
            "U is not 1, but the state is bad": mdp.bad & (now != 1),
            "U is below the next stage's": _below(now, later) & (repeat > 1),
            "U rises under every action that may be played": rises & ~mdp.bad,
        }
        if stage == last:
            slow_leak = "U is below the least risk, so U rises on a cycle, if only by very little"
            faults[slow_leak] = _below(now, least_risk(mdp).values)
        for fault, where in faults.items():
            if where.any():
                state = mdp.state_name(int(where.argmax()))
                raise CertificateError(f"The certificate fails in {state}, stage {stage}: {fault}.")
    bound = (
        float(weights @ values[:, 0, mdp.starts] @ mdp.start_weights) + last * repeat * allowance
    )
    if not bound <= risk * (1 + 2 * ROUNDING):
        raise CertificateError(f"The certificate proves a risk of {bound:.9g}, not {risk:.9g}.")
    return bound


def _below(values: Floats, others: Floats) -> Mask:
    return (values * (1 + ROUNDING) + UNDERFLOW < others) | ((values == 0) & (others > 0))


@as_written
@inner
def _clear_rises(
    t: Transitions, now: Floats, ahead: Floats, allowance: float, barred: Mask, rises: Mask
) -> None:
    for state in range(len(now)):
        for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
            change, positive = 0.0, False
            for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
                change += t.probability[entry] * (ahead[t.target[entry]] - now[state])
                positive |= ahead[t.target[entry]] > 0
            limit = allowance + (ROUNDING * now[state] + UNDERFLOW if now[state] > 0 else 0.0)
            # A risk of zero is exact: it is forgiven nothing, not even what underflows.
            holds = change <= limit if limit > 0 else not positive
            if holds and not barred[t.action[choice], state]:
                rises[state] = False
                break
