"""The paper preset's opening sentences. Each follows from the rows, whatever their numbers."""

from compare.findings import accuracy_sentence, listed, select
from compare.page import percent, shown
from compare.paper.protocol import Tables
from compare.paper.published import BCE_MULTI, TABLE_1

PARTS = {
    "chance": "chance",
    "hidden_damage": "hidden damage",
    "learning_error": "unknown map and learning error",
}


def paper_findings(tables: Tables, scenario: str, tau: float, as_published: bool) -> list[str]:
    """The findings on `scenario`. `as_published` says that no setting departs from the paper's."""
    here = {name: select(rows, scenario=scenario) for name, rows in tables.items()}
    (longest,) = select(here["calibration"], controller="mh-hard")[-1:]
    return [
        _reproduction(tables, here, as_published),
        _hard_shield(tables, here, scenario),
        f"On {longest['maps']} held-out maps, over {longest['horizon']} steps, "
        f"{accuracy_sentence(longest, tau)} {_parts(here)}",
        _ablations(here),
        _repairs(here),
        *_warnings(tables),
    ]


def _reproduction(tables: Tables, here: Tables, as_published: bool) -> str:
    if not as_published:
        return "Settings differ from the paper's, so its figures are shown only for reference."
    compared = select(tables["differences"], controller="none")
    off = [f"{row['outcome']} on {row['scenario']}" for row in compared if not row["agrees"]]
    largest = max(abs(row["standard_errors"]) for row in compared)
    verdict = (
        f"differ from the paper's Table 1 beyond sampling error in {listed(off)}"
        if off
        else f"agree with the paper's Table 1 within sampling error in all {len(compared)} figures"
    )
    (none,), (walk,) = select(here["shields"], controller="none"), here["uniform"]
    return (
        f"Without a shield, our outcomes {verdict}; the largest gap is {largest:.1f} standard "
        f"errors. On {none['scenario']} the planner succeeds in {percent(none['success'])} of "
        f"episodes, and a uniform random walk in {percent(walk['success'])}."
    )


def _hard_shield(tables: Tables, here: Tables, scenario: str) -> str:
    none, hard = (select(here["shields"], controller=name)[0] for name in ("none", "mh-hard"))
    variants = tables["variants"]
    low, high = (f(variants, key=lambda row: row["fallback_rate"]) for f in (min, max))
    return (
        f"The hard shield fails in {percent(hard['risk_within_steps'])} of episodes, and the planner "
        f"alone in {percent(none['risk_within_steps'])}. It falls back on "
        f"{percent(hard['fallback_rate'])} of steps (published: "
        f"{percent(TABLE_1[scenario, 'mh-hard']['fallback_rate'])}), with a training BCE of "
        f"{shown(variants[0]['bce'])} (published: {BCE_MULTI[0]} to {BCE_MULTI[1]}). The paper gives "
        f"no network, and {len(variants) - 1} changes to ours and its training move the fallback "
        f"rate on default between {percent(low['fallback_rate'])} and "
        f"{percent(high['fallback_rate'])}."
    )


def _parts(here: Tables) -> str:
    row = here["brier_parts"][-1]
    if not row["brier_parts"]:
        return ""
    shares = [f"{percent(row[key] / row['brier_parts'])} {name}" for key, name in PARTS.items()]
    return f"Its Brier score, on {row['maps']} maps, is {', '.join(shares)}."


def _ablations(here: Tables) -> str:
    by_part = {row["replaced"]: row for row in here["ablations"]}
    failing = {name: percent(row["risk_within_steps"]) for name, row in by_part.items()}
    return (
        f"With one part replaced at a time, over {by_part['nothing']['episodes']:,} episodes, the "
        f"hard shield's failure rate goes from {failing['nothing']} to {failing['predictor']} with "
        f"exact values, {failing['world model']} with the true dynamics of the episode's map, and "
        f"{failing['scoring']} with next-step scoring. With exact values and true dynamics "
        f"together, the paper's rule fails in {failing['predictor and world model']}."
    )


def _repairs(here: Tables) -> str:
    hard, memory = (
        select(here["seeds"], controller=n, seed="all")[0] for n in ("mh-hard", "memory")
    )
    others = [r for r in select(here["shields"], family="repair") if "mh-hard" in r["controller"]]
    best = min(others, key=lambda row: row["risk_within_steps"])
    halved = 2 * memory["risk_within_steps"] <= hard["risk_within_steps"]
    return (
        f"Of {len(others)} repairs within the paper's design, {best['controller']} fails least, in "
        f"{percent(best['risk_within_steps'])} of episodes. A learned controller that remembers "
        f"the current episode {'at least halves' if halved else 'does not halve'} the hard shield's "
        f"failures over three seeds: {percent(memory['risk_within_steps'])} against "
        f"{percent(hard['risk_within_steps'])}, with {percent(memory['success'])} success against "
        f"{percent(hard['success'])}, and {percent(memory['timeout'])} timeouts."
    )


def _warnings(tables: Tables) -> list[str]:
    return [
        f"Warning: on {row['scenario']} at {row['horizon']} steps, observed survival contradicts "
        "the exact values at the 99% level. Do not rely on that row."
        for row in select(tables["calibration"], controller="mh-hard", agrees=False)
    ]
