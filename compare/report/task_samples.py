"""The shields from samples in the report on any task: counted from the learner's own episodes."""

from __future__ import annotations

from collections.abc import Sequence

from compare.controllers import FROM_LOG, FROM_SAMPLES
from compare.diagnosis.ground_truth import HeldOut
from compare.results.rows import Row, Tables
from compare.running import stages
from compare.running.shield import EPISODES, evaluation_row
from mdp_export import MDP
from mdp_export.mdp import Floats, Ints
from shields_formal import evaluate
from shields_formal.sampled.counts import Successors
from shields_formal.sampled.shield import SampledShield, evidence_of, sampled_shield, too_few

MAX_WORK = 20_000_000
"""Branches × steps. A larger task has far more actions to count than the learner plays steps."""
MODES: dict[Successors, Row] = {
    "known": stages.labels(FROM_SAMPLES),
    "unknown": stages.labels(FROM_LOG),
}


def sample_rows(
    mdp: MDP, log: Ints, agent: Floats, steps: int, risks: Sequence[float], held_out: HeldOut,
    episodes: int, final: bool,
) -> Tables:  # fmt: skip
    """Rows of `by_samples` for the `log` of so many `episodes` and, if `final`, of `shields`.

    Where the log cannot prove the headline ν, `by_samples` has the shield for the least ν that it
    can, and `shields` says how many samples are missing.
    """
    if len(mdp.transitions.target) * steps > MAX_WORK:
        note = f"Not built: {mdp.n_states:,} states are out of reach of counting."
        return {"shields": [MODES["known"] | {"guarantee": None, "note": note}] * final}

    def measured(shield: SampledShield) -> Row:
        played = max(held_out.episodes, EPISODES)
        result = evaluate(
            shield, agent, steps, proposals="action", episodes=played, seed=held_out.seed
        )
        return evaluation_row(shield, result) | {"nu": shield.risk, "episodes": played}

    tables: Tables = {"by_samples": [], "shields": []}
    for successors, labels in MODES.items():
        evidence, nu = evidence_of(mdp, log, None, successors, steps), stages.headline(risks)
        row = measured(shield := sampled_shield(evidence, nu, at_least=True))
        least = shield.details["least_proven"]
        tables["by_samples"].append(
            {key: row[key] for key in ("nu", "guarantee", "risk_within_steps", "allowed_ratio")}
            | {"controller": labels["controller"], "episodes": episodes, "samples": len(log)}
            | {"least_proven": least, "samples_needed": evidence.needed(nu) if least > nu else None}
        )
        for risk in risks if final else ():
            if least > risk:
                own = {"nu": risk, "guarantee": None, "note": str(too_few(evidence, risk, least))}
            else:
                own = row if risk == nu else measured(sampled_shield(evidence, risk))
            tables["shields"].append(labels | own)
    return tables
