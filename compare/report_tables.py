"""The report's tables of detail, and its glossaries."""

from collections.abc import Sequence

from compare.counterexamples import CAUSES
from compare.findings import Row
from compare.page import Details, Table, estimate
from shields_formal.intervals import proportion_interval

SCENARIO = {"scenario": "scenario"}
BOTH = SCENARIO | {"controller": "controller"}
SHIFTS = {
    "shift_mud": "has another map, with more mud",
    "latent_damage_stress": "has faster damage and drain, and fewer repairs",
    "reward_thin": "pays less for the goal",
}
KINDS = {
    "classical": "Allows only actions that keep the least risk.",
    "delta": "Allows an action whose risk is within a factor of the least, step by step.",
    "delta-plus": "Allows an action whose risk is within ν of the least, step by step.",
    "optimistic": "Blocks only when the episode so far proves that the agent's risk exceeds ν.",
    "pessimistic": "Allows only when the episode so far proves that the risk stays within ν.",
    "online": "Grows from the classical shield between episodes, by the histories that it sees.",
    "offline": "Grows from the classical shield beforehand, by sampled histories.",
    "memoryless": "Grows from the classical shield beforehand, by states and not by histories.",
    "budget": "Carries the remaining risk along the episode, and knows nothing of the agent.",
    "tailored": "Spends ν where this agent would be blocked most, yet is safe for every agent.",
}


def frozen_table(learned: Sequence[Row]) -> Table:
    rows = []
    for row in learned:
        if "live_success" in row:
            wins, episodes = row["second_table_successes"], row["episodes"]
            live = {k: estimate(row[k], *v) for k, v in row["intervals"].items() if k in row}
            second = estimate(wins / episodes, *proportion_interval(wins, episodes))
            rows.append(dict(row) | live | {"second": second})
    columns = BOTH | {
        "success": "success, frozen",
        "live_success": "success, live",
        "second": "success, second table",
        "risk_within_steps": "failure, frozen",
        "live_risk_within_steps": "failure, live",
        "timeout": "timeout, frozen",
        "live_timeout": "timeout, live",
        "second_table_action_distance": "tables: actions differ",
        "second_table_viability_rms": "tables: RMS viability gap",
    }
    caption = (
        "Exact values hold for the frozen table. The live controller draws afresh at every "
        "step, and is simulated (95% intervals). The last two columns compare the table with "
        "a second one, drawn independently, on the held-out steps: the total variation "
        "distance of their actions, and their exact viability at the longest horizon."
    )
    return Table(rows, columns, caption, "exact, simulated")


def disagreement_table(rows: Sequence[Row]) -> Table:
    columns = BOTH | {
        "admitted_share": "learned admits",
        "learned_admits_formal_blocks": "learned admits, classical blocks",
        "learned_blocks_formal_admits": "learned blocks, classical admits",
        "learned_admits_threshold_blocks": "learned admits, threshold blocks",
        "learned_blocks_threshold_admits": "learned blocks, threshold admits",
    }
    caption = (
        "Shares of all actions, over the steps that the learned shield plays. The classical shield "
        "blocks any rise in the least risk, however small. The threshold shield blocks an action "
        "only if the least risk after it exceeds 1 − τ."
    )
    return Table(rows, columns, caption, "exact")


def path_table(path: Row) -> Details:
    keys = ("x", "y", "battery", "damage", "action", "score", "predicted", "exact")
    rows = [{"step": t} | {key: path[key][t] for key in keys} for t in range(path["steps"])]
    title = f"{path['scenario']}: {CAUSES[path['cause']]}, probability {path['probability']:.1e}"
    return Details(title, [Table(rows, {key: key for key in rows[0]}, basis="exact")])
