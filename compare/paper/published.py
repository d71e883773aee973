"""The figures that the paper reports, and how ours are compared with them.

Source: J. A. Arroyo, "Rule Relocation in Practice: Multi-Horizon Viability Prediction for Shielded
Planning", draft of 19 December 2025, Table 1 and sections 5.3, 6.3 and 6.5.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from scipy.special import ndtri

EPISODES_PER_RUN = 200
FIELDS = ("success", "fail_battery", "fail_damage", "timeout", "fallback_rate", "runs")
_TABLE = {
    "default": {
        "none": (0.258, 0.715, 0.023, 0.004, 0.0, 3),
        "mh-hard": (0.258, 0.713, 0.028, 0.001, 0.855, 3),
        "mh-soft": (0.260, 0.722, 0.018, 0.0, 0.0, 2),
        "sh30-hard": (0.260, 0.715, 0.025, 0.0, 0.928, 1),
    },
    "shift_mud": {
        "none": (0.232, 0.653, 0.115, 0.0, 0.0, 3),
        "mh-hard": (0.210, 0.670, 0.120, 0.0, 0.833, 2),
        "mh-soft": (0.180, 0.675, 0.143, 0.002, 0.0, 2),
        "sh30-hard": (0.190, 0.695, 0.115, 0.0, 0.923, 1),
    },
    "latent_damage_stress": {
        "none": (0.172, 0.765, 0.062, 0.001, 0.0, 3),
        "mh-hard": (0.162, 0.745, 0.093, 0.0, 0.849, 3),
        "mh-soft": (0.200, 0.712, 0.087, 0.001, 0.0, 2),
        "sh30-hard": (0.180, 0.725, 0.095, 0.0, 0.915, 1),
    },
    "reward_thin": {
        "none": (0.258, 0.715, 0.023, 0.004, 0.0, 3),
        "mh-hard": (0.258, 0.710, 0.033, 0.0, 0.831, 2),
        "mh-soft": (0.240, 0.720, 0.040, 0.0, 0.0, 2),
        "sh30-hard": (0.260, 0.715, 0.025, 0.0, 0.928, 1),
    },
}
TABLE_1 = {
    (scenario, controller): dict(zip(FIELDS, values, strict=True))
    for scenario, rows in _TABLE.items()
    for controller, values in rows.items()
}
BCE_MULTI, BCE_SINGLE = (0.21, 0.22), 0.34
COMPARED = ("success", "fail_battery", "fail_damage")


def differences(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each outcome of our rows against the published one, as a two-sample test of proportions.

    `agrees` holds at the 95% level for all the comparisons at once (Bonferroni).
    """
    limit, result = -ndtri(0.025 / (len(rows) * len(COMPARED))), []
    for row in rows:
        paper = TABLE_1[row["scenario"], row["controller"]]
        ours, theirs = row["episodes"], paper["runs"] * EPISODES_PER_RUN
        for outcome in COMPARED:
            pooled = (row[outcome] * ours + paper[outcome] * theirs) / (ours + theirs)
            error = (pooled * (1 - pooled) * (1 / ours + 1 / theirs)) ** 0.5
            z = (row[outcome] - paper[outcome]) / error
            result.append(
                {key: row[key] for key in ("scenario", "controller")}
                | {"outcome": outcome, "ours": row[outcome], "published": paper[outcome]}
                | {"standard_errors": z, "agrees": bool(abs(z) <= limit)}
            )
    return result
