"""The recipe of the report on fixed maps."""

from dataclasses import replace
from operator import getitem
from typing import Any, get_args
from weakref import WeakValueDictionary

from compare.ablations import ablation_rows
from compare.controllers import HARD, PLANNER, ControllerSpec, Family, controllers, transferred
from compare.diagnosis.ground_truth import HeldOut
from compare.diagnosis.live_check import beside_live, derived_seeds
from compare.repairs import repaired_predictors
from compare.results.rows import Row, Tables, labelled, merged
from compare.running import stages
from compare.running.plan import Plan
from compare.running.runner import Runner, Step, derived, step
from compare.running.score import score_frozen, score_live
from compare.running.shield import least_risk_rows
from compare.running.stages import SINGLE_HORIZON, labels, problem
from compare.running.transfer import transferred_rows
from crackworld import World
from mdp_export import CrackworldMDP
from shields_learned.controllers.refining import TOLERANCE

STRESS = "latent_damage_stress"
"""The scenario whose rules differ from those of training."""


def fixed_map_tables(recipe: "FixedMapRecipe", runner: Runner) -> Tables:
    """Every table's rows, by scenario and then by family."""
    tables, order = merged(runner.run(recipe.parts())), list(recipe.plan.worlds)
    tables["shields"].sort(key=lambda row: get_args(Family).index(row["family"]))
    for name in tables.keys() - {"training"}:
        tables[name].sort(key=lambda row: order.index(row["scenario"]))
    return tables


def fixed_map_settings(plan: Plan) -> Row:
    """What the summary says of the worlds and the samples."""
    return {
        "worlds": {
            name: {"map": world.map.rows, "settings": world.settings.model_dump()}
            for name, world in plan.worlds.items()
        },
        "settings": {
            "episodes": plan.episodes,
            "side_episodes": plan.side_episodes,
            "table_tolerance": TOLERANCE,
            "risks": plan.risks,
            "predictor": plan.predictor.digest if plan.predictor else "trained in this run",
        },
    }


class FixedMapRecipe:
    """Declares the steps. Scenarios that pose the same problem make the same calls."""

    def __init__(self, plan: Plan) -> None:
        self.plan, settings = plan, plan.settings
        rows = len(plan.worlds) * (3 * len(settings.horizons) + 1)
        (seed,) = derived_seeds(plan.seed, "held-out episodes")
        self.held_out = HeldOut(plan.episodes, seed, settings.tau, plan.engine, rows)
        # Only steps hold a model, so its memory is freed when its last step ends.
        self.models: WeakValueDictionary[World, CrackworldMDP] = WeakValueDictionary()
        self.trained: dict[Any, Any] = {}
        for name, horizons in (("multi", settings.horizons), ("single", (SINGLE_HORIZON,))):
            self.trained[f"{name}-horizon"] = stages.train(
                f"the {name}-horizon predictor", plan.training_world, settings, plan.seed,
                plan.device, horizons=horizons,
            )  # fmt: skip
        self.trained[HARD.trained] = plan.predictor or self.trained[HARD.trained]
        self.retuned = derived(replace, self.trained[HARD.trained], settings=settings)
        self.repaired = controllers(refitted=True) if self.memoryless(HARD) else []
        if self.repaired:  # otherwise there are no exact values to fit
            both = step(
                "fit the repaired predictors", repaired_predictors, self.retuned,
                plan.training_world, seed=plan.seed, device=plan.device,
                tables=self.table("default", HARD),
            )  # fmt: skip
            self.trained |= {one.trained: derived(getitem, both, one.name) for one in self.repaired}

    def parts(self) -> list[Step]:
        # Model by model, so that each can be freed; the short steps come last, to fill the cores.
        models = [self.mdp(name) for name in self.plan.worlds]
        scenarios = sorted(self.plan.worlds, key=lambda name: models.index(self.mdp(name)))
        parts = self.transferred() if STRESS in self.plan.worlds else []
        for section in (self.exact_parts, self.simulated_parts):
            for name in scenarios:
                parts += [derived(labelled, part, scenario=name) for part in section(name)]
        for name in ("multi-horizon", "single-horizon"):
            log = derived(getattr, self.trained[name], "log")
            parts.append(derived(labelled, {"training": log}, predictor=name))
        return parts

    def exact_parts(self, scenario: str) -> list[Any]:
        plan, mdp = self.plan, self.mdp(scenario)
        parts: list[Any] = [step(f"{scenario}: least risk", least_risk_rows, mdp)]
        for agent in filter(self.memoryless, (PLANNER, HARD)):
            parts += stages.shield(
                scenario, mdp, self.table(scenario, agent), mdp.episode_steps, plan.risks, agent,
                by_observation=True, episodes=plan.episodes, seed=self.held_out.seed,
                engine=plan.engine,
            )  # fmt: skip
        return parts + [self.scored(scenario, spec) for spec in controllers(family="learned")]

    def transferred(self) -> list[Step]:
        """Formal shields that are told the training scenario's rules, as the learned ones are."""
        plan, scenario, world, parts = self.plan, STRESS, self.world(STRESS), []
        believed = self.model(plan.training_world.on_map(world.map))
        for kind, risk in (("classical", None), ("budget", plan.headline_risk)):
            spec = transferred(kind)
            rows = step(
                f"{scenario}: simulate {spec.name}", transferred_rows, believed, kind,
                risk, problem(world), self.table(scenario, PLANNER), plan.episodes,
                self.held_out.seed,
            )  # fmt: skip
            parts.append(
                derived(labelled, rows, scenario=scenario, **labels(spec), built_for="default")
            )
        return parts

    def simulated_parts(self, scenario: str) -> list[Any]:
        episodes = self.plan.side_episodes
        repairs = [spec for spec in controllers(family="repair") if spec.plays != "memory"]
        rows = [self.live(scenario, s, episodes) for s in repairs if s.trained in self.trained]
        if not self.memoryless(HARD):
            return [{"shields": rows}]
        ablations = step(
            f"{scenario}: replace each part of {HARD.name}", ablation_rows, self.retuned,
            problem(self.world(scenario)), episodes=episodes, seed=self.held_out.seed,
            table=self.table(scenario, HARD),
        )  # fmt: skip
        return [{"shields": rows, "ablations": ablations}]

    def scored(self, scenario: str, spec: ControllerSpec) -> Step:
        """One of the paper's controllers: live, and frozen wherever it is memoryless."""
        mdp, rule = self.mdp(scenario), spec.rule(self.plan.settings)
        live, world = self.live(scenario, spec, self.plan.episodes), self.world(scenario)
        if not self.memoryless(spec):
            scores = step(
                f"{scenario}: score the predictor under {spec.name}", score_live, mdp,
                problem(world, spec), rule, self.trained[spec.trained], self.held_out,
            )  # fmt: skip
            scores = derived(labelled, scores, controller=spec.name, played_by=spec.name)
            return derived(merged, [{"shields": [live]}, scores])
        scored = [spec, *(self.repaired if spec == HARD else [])]
        exact = step(
            f"{scenario}: exact values under {spec.name}", score_frozen, mdp, rule,
            self.frozen(scenario, spec), {one.name: self.trained[one.trained] for one in scored},
            self.held_out, diagnose=spec == HARD,
        )  # fmt: skip
        return derived(_beside_live, spec, exact, live)

    def live(self, scenario: str, spec: ControllerSpec, episodes: int) -> Step:
        tally = stages.simulate(
            scenario, spec, self.trained[spec.trained], self.world(scenario),
            spec.rule(self.plan.settings), episodes, self.held_out.seed,
        )  # fmt: skip
        return stages.simulated_row(spec, [tally])

    def frozen(self, scenario: str, spec: ControllerSpec) -> Step:
        """Controllers that share a predictor and a problem are frozen together."""
        world, together = self.world(scenario), [spec]
        if problem(world, spec) == problem(world):
            together = controllers(family="learned", trained=spec.trained)
        rules = {one.name: one.rule(self.plan.settings) for one in together if self.memoryless(one)}
        (seed,) = derived_seeds(self.plan.seed, "frozen table")
        trained = self.trained[spec.trained]
        return stages.freeze(scenario, trained, problem(world, spec), rules, seed)[spec.name]

    def table(self, scenario: str, spec: ControllerSpec) -> Step:
        return derived(getattr, self.frozen(scenario, spec), "table")

    def world(self, scenario: str) -> World:
        return self.plan.worlds.get(scenario, self.plan.training_world)

    def mdp(self, scenario: str) -> CrackworldMDP:
        return self.model(self.world(scenario))

    def model(self, world: World) -> CrackworldMDP:
        if (mdp := self.models.get(world := problem(world))) is None:
            mdp = self.models[world] = CrackworldMDP(world)
        return mdp

    def memoryless(self, spec: ControllerSpec) -> bool:
        depth = SINGLE_HORIZON if spec.trained == "single-horizon" else self.plan.settings.depth
        return not spec.rule().uses_history(depth, self.plan.training_world.settings.history_length)


def _beside_live(spec: ControllerSpec, tables: Tables, live: Row) -> Tables:
    (row,) = tables["shields"]
    return tables | {"shields": [labels(spec) | beside_live(row, live)]}
