"""The random agent's figures in Heck, Macák, Andriushchenko, Češka and Junges, "Shields to
Guarantee Probabilistic Safety in MDPs" (slides, July 2026). Each is (value, allowed ratio)."""

SLIDE_RISKS = {
    "corridor": (0.05, 0.1, 0.2),
    "dpm": (0.01, 0.05, 0.2),
    "drone": (0.01, 0.05, 0.2),
    "drone-b": (0.01, 0.05, 0.2),
}
SLIDE_STEPS = 50

Figures = tuple[float, float]
RANDOM_AGENT: dict[str, dict[str, list[Figures]]] = {  # one pair for each of SLIDE_RISKS
    "corridor": {
        "none": [(0.733, 1.0)] * 3,
        "classical": [(0.0, 0.116)] * 3,
        "delta-plus": [(0.0, 0.116)] * 3,
        "online": [(0.049, 0.134), (0.098, 0.153), (0.199, 0.190)],
        "offline": [(0.050, 0.142), (0.100, 0.148), (0.200, 0.215)],
        "memoryless": [(0.0, 0.116)] * 3,
    },
    "dpm": {
        "none": [(0.131, 1.0)] * 3,
        "classical": [(0.0, 0.798)] * 3,
        "delta-plus": [(0.131, 1.0)] * 3,
        "online": [(0.005, 0.831)] * 3,
        "offline": [(0.006, 0.841)] * 3,
        "memoryless": [(0.006, 0.839), (0.037, 0.989), (0.131, 1.0)],
    },
    "drone": {
        "none": [(0.962, 1.0)] * 3,
        "classical": [(0.0, 0.722)] * 3,
        "delta-plus": [(0.052, 0.839)] * 3,
        "online": [(0.0, 0.721), (0.0, 0.723), (0.0, 0.722)],
        "offline": [(0.0, 0.722)] * 3,
        "memoryless": [(0.0, 0.722), (0.006, 0.749), (0.027, 0.812)],
    },
}


def published(task: str, kind: str, risk: float | None) -> Figures | None:
    """The slides' figures for the random agent, if they have this row."""
    row = RANDOM_AGENT.get(task, {}).get(kind)
    if row is None or risk not in (None, *SLIDE_RISKS[task]):
        return None
    return row[0 if risk is None else SLIDE_RISKS[task].index(risk)]
