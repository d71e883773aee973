"""`compare report --task`, and a user's own agent and critics, against plain NumPy."""

import numpy as np
import pytest
from terminal import answer, refusal

from compare.report import report, task_report
from compare.results.rows import select
from compare.running.cache import Cache
from crackworld import InputError, parse_map
from mdp_export import from_arrays, load_task
from shields_formal import Critic

TINY = {"iterations": 2, "episodes_per_iteration": 50, "rollouts": 4, "horizons": "1,2"}
TASK = TINY | {"min_updates": 0}
SETS = [f"--set={key}={value}" for key, value in TASK.items()]
FAST = {"engine": "sweep", "risks": [0.15], "show_progress": False}

START, LEDGE, ROAD, HOME, FALL = np.eye(5)
MOVES = [[ROAD, 0.9 * LEDGE + 0.1 * FALL], [HOME, 0.8 * HOME + 0.2 * FALL]]
MOVES += [[HOME, HOME], [HOME, HOME], [FALL, FALL]]
HURRY = np.array([[0.25, 0.75]] * 5)
TRUE_RISK = np.array([[0, 0.1 + 0.9 * 0.75 * 0.2], [0, 0.2], [0, 0], [0, 0], [1, 1]])


def hike(**options):
    return from_arrays(
        MOVES, bad=[4], actions=["careful", "quick"], labels={"goal": [3]}, **options
    )


@pytest.fixture(autouse=True)
def short_constructions(monkeypatch):
    monkeypatch.setattr("compare.running.shield.CONSTRUCTION_STEPS", 500)


@pytest.fixture
def no_page(monkeypatch):
    """Drawing the figures takes longer than all the rest."""
    monkeypatch.setattr("compare.pages.page.Page.write", lambda *_: None)


def test_an_agent_and_critics_get_exact_rows(tmp_path):
    critics = {"true": TRUE_RISK, "blind": lambda seen: np.zeros((len(seen), 2))}
    found = task_report(
        hike(), tmp_path, agent=HURRY, critics=critics, threshold=0.21, horizon=2, steps=2,
        settings=TASK, cache=Cache(enabled=False), **FAST,
    )  # fmt: skip
    alone = 0.75 * TRUE_RISK[0, 1]
    assert found.shield("none").risk_within_steps == pytest.approx(alone)
    assert found.shield("blind").risk_within_steps == pytest.approx(alone)
    for name in ("classical", "true"):  # both block `quick` at the start
        row = found.shield(name)
        assert (row.risk_within_steps, row.allowed_ratio) == pytest.approx((0, 1 - 0.75 / 2))
        assert row.allowed_ratio.method == "exact"
    assert found.shield("blind+budget").worst_case_risk <= 0.15 < alone
    (true,), (blind,) = (select(found["calibration"], controller=name) for name in critics)
    visits = np.array([1, 0.75 * 0.9, 0.25])
    assert true["rmse"] == pytest.approx(0, abs=1e-12)
    assert blind["bias"] == pytest.approx(np.average(TRUE_RISK[:3].mean(axis=1), weights=visits))
    assert all(row["live_agrees"] for row in select(found["shields"], family="learned"))
    assert "blind" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_planner_follows_the_reward_and_the_cache_tells_rewards_apart(tmp_path, no_page):
    def run(paid):
        rewards, settings = np.tile(paid, (5, 1)), TASK | {"tau": 0}
        options = {"steps": 2, "settings": settings, "cache": Cache(tmp_path / "cache")}
        return task_report(hike(rewards=rewards), tmp_path, **options, **FAST)

    hasty, careful = run([0, 1]), run([1, 0])
    assert hasty.shield("none").risk_within_steps == pytest.approx(0.28, abs=0.005)
    assert careful.shield("none").risk_within_steps < 0.005
    assert hasty.shield("classical").allowed_ratio == pytest.approx(0.5, abs=0.005)
    # Always quick: the exact viability over one step is .9 at the start, and .8 on the ledge.
    row = select(hasty["calibration"], horizon=1)[0]
    assert row["mean_exact"] == pytest.approx((0.9 + 0.9 * 0.8) / 1.9, abs=0.002) and row["agrees"]
    curve = select(hasty["by_samples"], controller="mh-hard")
    assert [one["episodes"] for one in curve] == [50, 100]
    assert 50 < curve[0]["samples"] <= 100 < curve[1]["samples"] <= 200
    assert curve[-1]["risk_within_steps"] == hasty.shield("mh-hard").risk_within_steps
    for name in ("budget-from-samples", "budget-from-log"):
        counted = select(hasty["by_samples"], controller=name)
        assert [one["samples"] for one in counted] == [one["samples"] for one in curve]
        assert all(one["risk_within_steps"] <= one["nu"] for one in counted)
    assert hasty.shield("budget-from-samples").allowed_ratio >= 0.5
    # The hasty planner hardly tries `careful`, so its log alone proves little.
    assert counted[-1]["nu"] >= counted[-1]["least_proven"] > 0.15
    assert "samples prove no bound" in select(hasty["shields"], controller=name)[0]["note"]


def test_the_command_takes_an_environment_with_files_for_the_agent_and_the_critic(
    tmp_path, no_page
):
    lake = load_task("gym:FrozenLake-v1")
    np.save(agent := tmp_path / "down.npy", np.ones(16, int))
    rows = "".join(f"{state},3,0.5\n" for state in np.flatnonzero(~lake.absorbing))
    (critic := tmp_path / "mine.csv").write_text(f"state,horizon,risk\n{rows}")
    found = answer(
        "report", "--task", "gym:FrozenLake-v1", "--agent", agent, "--critic", critic, "--steps", 6,
        "--risk", 0.3, "--engine", "sweep", "--no-cache", "--out", tmp_path / "out", *SETS,
    )  # fmt: skip
    chain, t = np.zeros((16, 16)), lake.transitions
    for state in range(16):
        entries = slice(*t.row_ptr[4 * state + 1 :][:2])
        chain[state, t.target[entries]] = t.probability[entries]
    (alone,) = select(found["shields"], controller="none")
    assert alone["risk_within_steps"] == pytest.approx(
        np.linalg.matrix_power(chain, 6)[0] @ lake.bad
    )
    (scored,) = select(found["calibration"], controller="mine")
    assert (scored["horizon"], scored["mean_prediction"]) == (3, pytest.approx(0.5))
    assert "mine+budget" in (tmp_path / "out" / "shields.csv").read_text()


def test_an_agent_and_a_critic_on_crackworld(tmp_path, no_page):
    settings = TINY | {"max_steps": 30, "step_drain": 0.25, "history_length": 1}
    settings |= {"slip_extra_drain": 0.25, "delta_damage_mud": 0.5, "rho_repair": 0.5}
    found = report(
        tmp_path, scenario="default", map=parse_map("s.g"), settings=settings, episodes=100,
        agent=lambda seen: np.full(len(seen), 4), horizon=30, cache=Cache(enabled=False),
        critics=[Critic(lambda seen: np.zeros((len(seen), 5)))], **FAST,
    )  # fmt: skip
    # The agent always waits. The classical shield lets it do so twice, and then takes it home.
    assert found.shield("none").risk_within_steps == found.shield("critic").risk_within_steps == 1
    assert found.shield("classical").allowed_ratio == pytest.approx(0.5)
    assert found.shield("mh-hard").risk_within_steps.method == "simulated"
    assert select(found["calibration"], controller="critic")[0]["bias"] > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 10}, "horizon of 30"),
        ({"settings": {"history_length": 40}}, "at most 31"),
        ({"settings": {"width": 5}}, "Unknown setting 'width'"),
        ({"critics": {"classical": TRUE_RISK}}, "built-in"),
        ({"threshold": 0.1}, "describe a --critic"),
        ({"episodes": 5}, "episodes must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        task_report(hike(), tmp_path, engine="sweep", **options)
    assert not list(tmp_path.iterdir())


def test_a_critic_that_cannot_be_scored_is_refused_before_any_work(tmp_path):
    rows = "".join(f"{state},2,0.1,0.2\n" for state in range(5))
    (critic := tmp_path / "wide.csv").write_text(f"state,horizon,risk_careful,risk_quick\n{rows}")
    cache = Cache(tmp_path / "cache")
    with pytest.raises(InputError, match=r"a column risk.*drop its horizon"):
        task_report(hike(), tmp_path, critics=[critic], settings=TASK, cache=cache, **FAST)
    assert list(tmp_path.iterdir()) == [critic]


def test_options_of_a_task_and_of_crackworld_do_not_mix():
    assert "for Crackworld" in refusal("report", "--task", "corridor", "--preset", "quick")
    assert "go with --task" in refusal("report", "--task", "shift_mud", "--steps", 9)
    assert "takes no --agent" in refusal("report", "--preset", "paper", "--agent", "uniform")
