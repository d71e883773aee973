"""Tables and figures of shields: outcomes, risk against allowed ratio, and convergence."""

from collections.abc import Mapping, Sequence
from typing import Any

from compare.charts import colour, legend, outcome_bars, panels, picture
from compare.page import Cell, Picture, Table, estimate

Row = Mapping[str, Any]
Groups = Mapping[str, Sequence[Row]]

HEADERS = {
    "scenario": "scenario",
    "controller": "controller",
    "replaced": "replaced",
    "nu": "ν",
    "guarantee": "guarantee",
    "live_success": "success, live",
    "success": "success",
    "fail_battery": "battery failure",
    "fail_damage": "damage failure",
    "timeout": "timeout",
    "risk_within_steps": "failure",
    "risk": "risk",
    "worst_case_risk": "worst-case risk",
    "fallback_rate": "fallback",
    "allowed_ratio": "allowed ratio",
    "bound": "best possible ratio",
}
MARKERS = {"safe": "o", "permissive": "s", "none": "^"}
LINEAR_BELOW = 1e-3


def measure(row: Row, key: str) -> Any:
    """A cell that says how a figure was found, unless it is exact."""
    value, method = row.get(key), (row.get("methods") or {}).get(key, "exact")
    if key == "nu":
        return None if value is None else Cell(f"{value:g}")
    if key == "bound" and value is not None:
        return Cell(value, "at most")
    if value is None or method == "exact":
        return value
    if interval := (row.get("intervals") or {}).get(key):
        return estimate(value, *interval)
    return Cell(value, {"bound": "at most", "lower bound": "at least"}.get(method, method))


def shield_table(rows: Sequence[Row], keys: Sequence[str], caption: str) -> Table:
    """The columns `keys` that have any value, marked with the methods behind them."""
    keys = [key for key in keys if any(row.get(key) is not None for row in rows)]
    methods = {(row.get("methods") or {}).get(key) for row in rows for key in keys}
    if "lower bound" in methods or "bound" in keys:
        methods.add("bound")
    basis = ", ".join(word for word in ("exact", "bound", "simulated") if word in methods)
    cells = [{key: measure(row, key) for key in keys} for row in rows]
    return Table(cells, {key: HEADERS[key] for key in keys}, caption, basis)


def outcomes_picture(groups: Groups, caption: str, label_key: str = "controller") -> Picture:
    """A panel of outcome bars for each group. All groups list the same controllers."""
    count = max(map(len, groups.values()))
    size = (min(4.5, 10.4 / len(groups)), 0.6 + 0.2 * count)
    with panels(1, len(groups), size, sharey=True) as (figure, axes):
        for axis, (title, rows) in zip(axes[0], groups.items(), strict=True):
            outcome_bars(axis, rows, label_key)
            axis.set_title(title)
            axis.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        legend(figure)
        methods = {(row.get("methods") or {}).get("success") for g in groups.values() for row in g}
        return picture(figure, caption, ", ".join(sorted(filter(None, methods))))


def tradeoff_picture(groups: Groups) -> Picture:
    """Risk against allowed ratio. A line joins the values of ν of one kind."""
    with panels(1, len(groups), (3.5, 3.9)) as (figure, axes):
        for axis, (title, rows) in zip(axes[0], groups.items(), strict=True):
            rows = [row for row in rows if row.get("allowed_ratio") is not None]
            for name in dict.fromkeys(row["controller"] for row in rows):
                _draw_kind(axis, [row for row in rows if row["controller"] == name])
            bounds = sorted((row["nu"], row["bound"]) for row in rows if row.get("bound"))
            if bounds:
                style = {"color": "black", "markersize": 14, "markeredgewidth": 1.5, "zorder": 1}
                axis.plot(*zip(*bounds, strict=True), "_", label="bound at risk ν", **style)
            axis.set_xscale("symlog", linthresh=LINEAR_BELOW, linscale=0.5)
            axis.set_xticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.001", "0.01", "0.1", "1"])
            axis.set(title=title, xlabel="risk", xlim=(-LINEAR_BELOW / 3, 1.3))
            axis.grid(color="#eeeeee")
        axes[0, 0].set_ylabel("allowed ratio")
        legend(figure)
        caption = (
            "The planner's risk against the share of its actions that each shield allows: up and "
            "to the left is better. Discs are safe for every agent, squares are permissive, "
            "triangles have no guarantee, and stars are learned. Hollow marks are simulated, and "
            "show failures within the episode. No shield that keeps the risk within ν and is "
            "classical after a bad visit can pass the black bar at ν. Risk is on a log scale "
            f"above {LINEAR_BELOW}."
        )
        return picture(figure, caption, "exact, bound, simulated")


def _draw_kind(axis: Any, rows: Sequence[Row]) -> None:
    first, name = rows[0], rows[0]["controller"]
    learned = first["family"] == "learned" and name != "none"
    simulated = first["methods"]["allowed_ratio"] == "simulated"
    risks = [row["risk_within_steps" if row.get("risk") is None else "risk"] for row in rows]
    ratios = [row["allowed_ratio"] for row in rows]
    axis.plot(
        risks,
        ratios,
        marker="*" if learned else MARKERS[first["guarantee"]],
        markersize=11 if learned or name == "classical" else 5.5,
        markerfacecolor="white" if simulated else colour(name),
        color=colour(name),
        linewidth=0.8 * (len(rows) > 1),
        zorder=1.5 if name == "classical" else 2,
        label=name,
    )


def convergence_picture(groups: Groups) -> Picture:
    """The allowed ratio and the risk of the constructed shields, as their construction goes on."""
    with panels(2, len(groups), (3.4, 1.9), sharex=True) as (figure, axes):
        for pair, (title, rows) in zip(axes.T, groups.items(), strict=True):
            for row in (row for row in rows if row.get("curve")):
                steps, name = [point["steps"] for point in row["curve"]], row["controller"]
                for axis, key in zip(pair, ("allowed_ratio", "risk"), strict=True):
                    values = [point[key] for point in row["curve"]]
                    label = f"{name}, ν = {row['nu']:g}"
                    axis.plot(steps, values, "o-", color=colour(name), label=label)
            pair[0].set_title(title)
            pair[0].ticklabel_format(axis="y", useOffset=False)
            pair[1].set_xlabel("construction steps")
        axes[0, 0].set_ylabel("allowed ratio")
        axes[1, 0].set_ylabel("risk")
        legend(figure)
        caption = (
            "How the constructed shields grow from the classical one. Each curve ends at the "
            "construction's budget of steps."
        )
        methods = {
            r["methods"]["allowed_ratio"] for g in groups.values() for r in g if r.get("curve")
        }
        return picture(figure, caption, ", ".join(sorted(methods)))
