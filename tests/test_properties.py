"""Expressions, goals and properties in model files, and the names of unlabelled choices."""

import json

import numpy as np
import pytest
import stormpy
from hypothesis import given, settings
from hypothesis import strategies as st
from model_texts import saved
from terminal import answer, refusal, run

from benchmarks.references import compared
from mdp_export import ModelWarning, export_model, limits, load_model
from mdp_export.formats.choice_names import named_by_position

WALK = """mdp
const int N = 6;
const double p;
formula gap = x - y;
module left
  x : [0..N] init 2;
  [] x>0 & x<N -> p:(x'=x+1) + 1-p:(x'=x-1);
  [rest] x=0 | x=N -> true;
  [] x>0 & x<N-1 -> 0.25:(x'=x+2) + 0.75:(x'=x-1);
endmodule
module right = left [x=y, rest=wait] endmodule
label "top" = x=N;
label "low" = y=0;
rewards "cost" [] x>1 : x; [rest] true : 0.5; endrewards
"""
PROPS = """// a comment with "quotes" and P=? in it
const int T;
label "both" = "top" & y=N;
"ever": Pmax=? [ F "both" ];
"until": Pmin=? [ !"low" U gap>=2 ];
"soon": Pmax=? [ y>0 U<=T "top" ]
"sooner" : Pmax=? [ F<T+1 x=N ]
P=? [ F "top" ];
"cost": R{"cost"}min=? [ F "top" ];
"sure": P>=1 [ F "top" ];
"always": Pmax=? [ G x>0 ];
"late": Pmax=? [ F>=3 "top" ];
"nested": Pmax=? [ F G "top" ];
"ratio": Pmax=? [ F "top" ] / Pmax=? [ F "low" ];
"most": filter(max, Pmax=? [ F "top" ], x=1);
"""
FOR_STORM = {
    "ever": 'Pmax=? [ F "top" & y=N ]',
    "until": 'Pmin=? [ !"low" U gap>=2 ]',
    "soon": 'Pmax=? [ y>0 U<=7 "top" ]',
    "sooner": "Pmax=? [ F<=7 x=N ]",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model as PRISM and, by Storm's own translation, as JANI, with Storm's own values."""
    folder = tmp_path_factory.mktemp("walk")
    saved(folder, PROPS, "walk.props")
    program = stormpy.parse_prism_program(str(saved(folder, WALK, "walk.prism")))
    text = "".join(f'"{name}": {query};' for name, query in FOR_STORM.items())
    program, queries = stormpy.instantiate_constants(
        program, "p=0.5", stormpy.parse_properties(text, program)
    )
    stormpy.io.export_jani_to_file(str(folder / "walk.jani"), *program.to_jani(queries))
    rows = ["file\tprops\tconstants\tproperty\treference"]
    for name, query in zip(FOR_STORM, queries, strict=True):
        model = stormpy.build_model(program, [query])
        value = stormpy.model_checking(model, query).get_value(model.initial_states[0])
        assert 0.01 < value < 0.99
        rows += [f"walk.prism\twalk.props\tp=0.5,T=7\t{name}\t{value}"]
        rows += [f"walk.jani\t\t\t{name}\t{value}"]
    saved(folder, "\n".join(rows), "references.tsv")
    return folder


def task(folder, *more):
    return (
        "exact",
        "--engine",
        "sweep",
        "--task",
        folder / "walk.prism",
        "--const",
        "p=0.5",
        *more,
    )


def test_properties_have_the_values_that_storm_alone_gives(folder):
    assert [row["verdict"] for row in compared(folder)] == ["ok"] * 8


def test_an_until_is_bad_and_goal(folder):
    asked = task(folder, "--props", folder / "walk.props", "--property", "soon", "--const", "T=7")
    spelled = task(folder, "--bad", "top", "--goal", "!(y>0)", "--policy", "worst", "--horizon", 7)
    assert answer(*asked)["rows"] == answer(*spelled)["rows"]
    assert "the property soon asks for" in run(*asked)[1]
    assert "asks for" not in run(*asked, "--policy", "uniform")[1]


def test_a_goal_ends_the_episode_unless_it_is_bad(folder, tmp_path):
    mdp = load_model(folder / "walk.prism", "x=3", "p=0.5", goal="y=1")
    x, y = mdp.variables["x"], mdp.variables["y"]
    ended = (y == 1) & (x != 3)
    assert (mdp.bad == (x == 3)).all() and (mdp.labels["goal"] == ended).all()
    assert mdp.absorbing[ended].all() and not mdp.absorbing[mdp.bad].any()
    assert not mdp.rewards["cost"][ended[mdp.transitions.owners()]].any()
    export_model(mdp, tmp_path / "walk.umb")
    again = load_model(tmp_path / "walk.umb", 'x+y=4 & !"goal"')
    assert (again.bad == ((x + y == 4) & ~ended)).all() and again.actions == mdp.actions


NUMBERS = st.recursive(
    st.sampled_from(["x", "y", "N", "gap", "p", "0.4", "3"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["{}+{}", "{}-{}", "{}*{}", "({})/5-{}", "min({},{})", "floor({})*-({})",
             "mod(ceil({}),3)+{}", "(x>2 ? {} : {})", "pow({},2)-{}"]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)  # fmt: skip
CONNECTIVES = ["{} & {}", "{} | !{}", "({} => {})", "({} <=> {})"]
TRUTHS = st.recursive(
    st.builds("{}{}{}".format, NUMBERS, st.sampled_from(["<", "<=", "=", "!=", ">"]), NUMBERS),
    lambda inner: st.builds(str.format, st.sampled_from(CONNECTIVES), inner, inner),
    max_leaves=3,
)  # fmt: skip


@pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")
@settings(max_examples=25, derandomize=True, deadline=None)
@given(expression=TRUTHS)
def test_an_expression_holds_where_storm_puts_it_as_a_label(folder, expression):
    path = saved(folder, f'{WALK}label "same" = {expression};', "labelled.prism")
    mdp = load_model(path, expression, "p=0.5")
    assert (mdp.bad == mdp.labels["same"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--property cost", "is an expected reward"),
        ("--property sure", "is a test against a threshold"),
        ("--property always", "is an invariant"),
        ("--property late", "bounded from below"),
        ("--property nested", "nested or compound"),
        ("--property ratio", "nested or compound"),
        ("--property most", "is a filter"),
        ("--property untl", "Did you mean 'until'"),
        ("--property soon", "--const T=VALUE"),
        ("--property soon --const T=-1", "allows -1 steps"),
        ("--property 5", "neither Pmin nor Pmax"),
        ("--property ever --bad top", "Drop --bad"),
        ("--bad top", "Say which property"),
    ],
)
def test_other_kinds_of_property_are_refused_by_name(folder, options, message):
    assert message in refusal(*task(folder, "--props", folder / "walk.props", *options.split()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--bad x==1", "Cannot read 'x==1'"),
        ("--bad gap", "it is a number, and must be true or false"),
        ("--bad x&true", "is a number, and must be true or false"),
        ("--bad gaps>1", "Did you mean 'gap'"),
        ('--bad top --goal !"lo"', 'no label "lo"'),
        ("--bad top --goal reward<0", "no condition on transitions"),
        ("--property ever", "--props"),
    ],
)
def test_faults_in_expressions_are_named(folder, options, message):
    assert message in refusal(*task(folder, *options.split()))


def test_a_property_keeps_deadlocks_as_prism_does(tmp_path):
    text = "dtmc module m s:[0..2]; [] s=0 -> 0.25:(s'=1) + 0.75:(s'=2); endmodule"
    query = ("exact", "--task", saved(tmp_path, text))
    with pytest.warns(ModelWarning, match="1 deadlock state"):
        found = answer(*query, "--props", saved(tmp_path, "P=? [F s=1]", "p"), "--property", 1)
    assert found["rows"] == [{"state": "start", "horizon": None, "viability": 0.75, "risk": 0.25}]
    assert "is a deadlock" in refusal(*query, "--bad", "s=1")
    assert answer(*query, "--bad", "s=1", "--goal", "s=2")["rows"][0]["risk"] == 0.25


def test_a_jani_filter_over_several_starts_is_not_passed_off_as_their_mean(folder, tmp_path):
    model = json.loads((folder / "walk.jani").read_text())
    del next(v for v in model["variables"] if v["name"] == "x")["initial-value"]
    model["properties"][0]["expression"]["fun"] = "max"
    path = saved(tmp_path, json.dumps(model), "starts.jani")
    assert "max over 7 initial states" in refusal("exact", "--task", path, "--property", "ever")


def test_unlabelled_choices_are_named_after_their_commands(folder, monkeypatch):
    edges = json.loads((folder / "walk.jani").read_text())["automata"][1]["edges"]
    jump = 1 + next(i for i, edge in enumerate(edges) if "0.25" in json.dumps(edge))
    for file, constants, name in (("walk.jani", None, jump), ("walk.prism", "p=0.5", 3)):
        mdp = load_model(folder / file, "top", constants)
        t, x, y = mdp.transitions, mdp.variables["x"], mdp.variables["y"]
        jumps = t.action == mdp.actions.index(f"right.{name}")
        rises = np.maximum.reduceat(y[t.target], t.row_ptr[:-1]) - y[t.owners()]
        assert jumps.any() and (jumps == (rises == 2)).all()
        unlabelled = np.array(["." in action for action in mdp.actions])[t.action]
        assert list(mdp.rewards) == ["cost"]
        assert (mdp.rewards["cost"] == (x * (x > 1))[t.owners()])[unlabelled].all()
    monkeypatch.setattr(limits, "MAX_TABLE_ENTRIES", 7 * mdp.n_states)
    with pytest.warns(ModelWarning, match="too many commands"):
        plain = load_model(folder / "walk.prism", "top", "p=0.5")
    assert plain.fingerprint == named_by_position(mdp).fingerprint


@pytest.mark.parametrize("copy", ["", "module n = m [s=t, done=over] endmodule"])
def test_commands_that_share_a_label_in_storm_keep_their_own_names(tmp_path, copy):
    """Command n ends its module with probability n / 100, by which its choices are known."""
    guards = ["s=2", "s=0", "s=0 & s<2", "s=1 | s=2", "s=1", "!s=1", "s=2 & s=2", "s=1 & false"]
    commands = "".join(
        f"[] {guard} & !done -> {n}/100:(done'=true) + 1-{n}/100:(s'=mod(s+1,3));\n"
        for n, guard in enumerate((f"({guard})" for guard in guards), 1)
    )
    text = f"mdp module m s:[0..2]; done:bool; {commands} endmodule {copy}"
    mdp = load_model(saved(tmp_path, f"{text} rewards [] true : 3; endrewards"), "done",
                     allow_deadlocks=True)  # fmt: skip
    t, names = mdp.transitions, np.array(mdp.actions)[mdp.transitions.action]
    numbers = np.rint(100 * np.minimum.reduceat(t.probability, t.row_ptr[:-1])).astype(int)
    moved = mdp.variables["s"][t.target] != mdp.variables["s"][t.owners()].repeat(
        np.diff(t.row_ptr)
    )
    modules = np.where(np.logical_or.reduceat(moved, t.row_ptr[:-1]), "m", "n")
    expected = [f"{m}.{n}" if n < 100 else "unnamed" for m, n in zip(modules, numbers, strict=True)]
    assert names.tolist() == expected and len(set(expected)) == (15 if copy else 8)
    assert mdp.rewards["default"] == pytest.approx(3 * (names != "unnamed"))
