"""`check_shield` passes each built-in kind and catches broken shields; guarantees are as stated."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mask_shields import STEPS, Lax, Opaque
from shield_oracle import build, fork, random_model

from mdp_export import from_arrays
from shields_formal import (
    CATALOGUE,
    KINDS,
    BrokenShield,
    Certificate,
    CertificateError,
    MaskBatch,
    MaskShield,
    Shield,
    check_shield,
    make_shield,
    verify_certificate,
)

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_passes_the_check(kind):
    model = random_model(5)
    shield = build(model, kind, model.risk_at(0.3), STEPS, "action")
    verdict = check_shield(shield, STEPS, episodes=200, engine="sweep").verdict
    assert (
        verdict
        == {"safe": "proved", "permissive": "not refuted", "none": "nothing claimed"}[
            shield.guarantee
        ]
    )


class Strict(MaskShield):
    guarantee, risk = "permissive", 0.2

    def allowed(self, state, memory):
        return [True, False]


class Sharing(MaskShield):
    calls = 0

    def allowed(self, state, memory):
        self.calls += 1
        return [True, self.calls > 10]


def altered(**methods):
    """A shield that blocks action 1, but whose batch has these methods."""
    methods.setdefault("allowed", lambda self, rows: np.tile([True, False], (len(rows), 1)))
    batch = type("Altered", (MaskBatch,), methods)
    begin = {"batch": lambda self, states, seed=None: batch(self.mdp, states, seed)}
    shield = type("Custom", (Shield,), begin)()
    shield.mdp = fork().mdp
    return shield


def answering(answer):
    return type("Fixed", (MaskShield,), {"allowed": lambda *_: answer})(fork().mdp)


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (object, "lacks mdp"),
        (lambda: Lax(fork().mdp), "admits a risk of 1.0, above its bound 0.2"),
        (lambda: Opaque(Lax(fork().mdp)), "reached a bad state in"),
        (lambda: Strict(fork().mdp), "claims to be permissive"),
        (lambda: Sharing(fork().mdp), "share their memory"),
        (lambda: answering([False, False]), "allows no action in state 0"),
        (lambda: answering([0.3, 0.7]), "2 Booleans"),
        (lambda: replace(make_shield(fork().mdp), risk=None), "needs a `risk`"),
        (lambda: altered(fallback=lambda self, rows, d, mask: d), "its mask blocks"),
        (lambda: altered(fallback=lambda self, rows, d, mask: d * mask), "plays no distribution"),
        (lambda: altered(advance=lambda *_: None), "lost track"),
    ],
)
def test_the_check_catches_a_broken_shield(make, fault):
    with pytest.raises(BrokenShield, match=fault):
        check_shield(make(), 3, episodes=200, engine="sweep")


def test_a_stage_of_a_certificate_lasts_whole_steps():
    mdp = from_arrays([[[0, 0.05, 0.95]], [[0, 1, 0]], [[0, 0, 1]]], bad=[1], layout="state-first")
    certificate = Certificate(np.array([[[0, 1, 0], [0.05, 1, 0]]]), repeat=1, allowance=0.05)
    assert verify_certificate(mdp, certificate, 0.05) == pytest.approx(0.05)
    with pytest.raises(CertificateError, match="repeat"):  # it would prove a risk of .0005
        verify_certificate(mdp, replace(certificate, repeat=0.01), 0.05)


def test_the_docs_give_each_kind_its_guarantee():
    page = (Path(__file__).parent.parent / "docs" / "shields.md").read_text(encoding="utf-8")
    assert all(f"| `{kind.name}` | {kind.guarantee} |" in page for kind in CATALOGUE.values())
    model = random_model(0)
    for name in KINDS:
        assert build(model, name, model.risk_at(0.3)).guarantee == CATALOGUE[name].guarantee
