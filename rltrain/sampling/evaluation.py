"""Evaluation, on envs and random streams of its own."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain.accelerate import Accelerator
from rltrain.accelerate.replay import WORTH_A_RECORD
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.policy.lineup import Agent, Lineup
from rltrain.policy.module import PolicyModule
from rltrain.protocols import EnvSource
from rltrain.sampling.sampler import Sampler
from rltrain.sampling.settings import SamplerSettings
from rltrain.sampling.summaries import summarize
from rltrain.support.seeding import derive_seed, global_generators

_ENDLESS_HORIZON = 10_000
Outcomes = dict[str, np.ndarray]


def episode_shares(episodes: int, num_envs: int) -> np.ndarray:
    """Each env plays a fixed share of the episodes: taking the first to finish would favour short ones."""
    return (episodes + np.arange(num_envs)[::-1]) // num_envs


class Evaluator:
    """Every evaluation of a run meets the same env seeds, so their returns differ by the policy alone.

    `scored` names the policies whose returns count as the run's. With `eval.opponent`, the lineup seats it already.
    Envs that are `shared` are training's own, so they may be played only once it is over.
    """

    def __init__(
        self,
        config: Config,
        source: EnvSource,
        policies: Mapping[str, PolicyModule],
        lineup: Lineup,
        *,
        scored: list[str],
        horizon: int | None,
        shared: bool = False,
    ) -> None:
        self._config, self._scored, self._seed = config.eval, scored, derive_seed(config.seed, "evaluation")
        self._lineup, self._policies, self._shared = lineup, dict(policies), shared
        self.latest_returns = np.zeros(0)
        """Of the scored policies, in the latest evaluation."""
        if config.eval.episodes < len(lineup.seatings):
            raise UserError(f"Each side must meet eval.opponent. Pass eval.episodes={len(lineup.seatings)} or more.")
        most = getattr(source, "num_envs", None) or config.eval.num_envs  # a simulator may have a count of its own
        horizon = config.eval.horizon or horizon
        self._may_be_endless = horizon is None and source.time_limit is None
        self._settings = SamplerSettings(
            num_envs=max(min(config.eval.num_envs, config.eval.episodes, most), len(lineup.seatings)),
            explore=config.eval.explore,
            horizon=_ENDLESS_HORIZON if self._may_be_endless else horizon,
            info_metrics=config.metrics.info,
            env_kwargs=config.eval.env_kwargs,
        )
        training = policies[scored[0]].accelerator
        self._accelerator = Accelerator(
            str(training.device),
            compile=False,
            cuda_graphs=training.cuda_graphs,
            replay_after=math.inf if config.compile == "false" else WORTH_A_RECORD,
        )
        with global_generators(self._seed):
            self._sampler = Sampler(source, self._policies, lineup, self._settings, self._accelerator)
        self._kind, self._called = [self._settings.num_envs, type(self._sampler.envs).__name__], False

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if self._shared:
            raise UserError("Evaluation shares training's envs, so call_eval_envs would change those. Use call_envs.")
        self._called = True
        return self._sampler.envs.call(method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Each evaluation resets the envs, but a curriculum's level outlasts that."""
        if self._shared:
            return {}
        return {"envs": self._sampler.envs.state_dict(), "kind": self._kind, "called": self._called}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._called = state["called"]
        if state["kind"] == self._kind and not self._shared:
            self._sampler.envs.restore(state["envs"])
        elif self._called:
            raise UserError(
                f"A callback has set up this run's {state['kind'][0]} evaluation envs, and that would be lost. "
                "Leave eval.num_envs, eval.episodes and eval.horizon so that there are as many, of the same kind."
            )

    def episodes(self) -> Outcomes:
        """A row for each agent's episode, with the name of its `policy`."""
        shares = episode_shares(self._config.episodes, self._settings.num_envs)
        # A game is known to be over for all of its agents only once a later one has shown.
        needed = shares + self._lineup.multi_agent
        seen: list[set[int]] = [set() for _ in shares]
        parts: list[Outcomes] = []
        self._accelerator.epoch += 1
        unplayed: list[tuple[int, int, Agent, float]] = []
        if hasattr(self._sampler.envs, "unplayed"):
            self._sampler.envs.unplayed = unplayed
        with global_generators(self._seed, self._accelerator.device):
            self._sampler.reset(self._seed)
            while any(len(ids) < count for ids, count in zip(seen, needed, strict=True)):
                for policy, finished in self._sampler.sample(ticks=20).finished.items():
                    parts.append({**finished, "policy": np.full(len(finished["id"]), policy)})
                    for env, episode in zip(finished["env"], finished["id"], strict=True):
                        seen[env].add(episode)
        table = self._with_unplayed(
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, unplayed
        )
        counted = [episode for ids, share in zip(seen, shares, strict=True) for episode in sorted(ids)[:share]]
        table = _rows(table, np.isin(table["id"], counted))
        if self._may_be_endless and (table["length"] == _ENDLESS_HORIZON).any():
            self._may_be_endless = False
            logging.getLogger("rltrain").warning(
                "The env has no time limit, so evaluation episodes were cut at %d steps. eval.horizon changes that.",
                _ENDLESS_HORIZON,
            )
        return table

    def _with_unplayed(self, table: Outcomes, unplayed: list[tuple[int, int, Agent, float]]) -> Outcomes:
        """A player whose opponent folds at once has won, though it has no step to learn from."""
        seatings, agents = self._lineup.seatings, list(self._lineup.seatings[0])
        rows = {key: row for row, key in enumerate(zip(table["id"].tolist(), table["agent"].tolist(), strict=True))}
        added = []
        for game, env, agent, reward in unplayed:
            if (row := rows.get((game, agents.index(agent)))) is not None:
                table["return"][row] += reward
            elif reward or self._config.opponent:
                known = {"id": game, "env": env, "agent": agents.index(agent), "return": reward, "length": 0}
                added.append(known | {"policy": seatings[env % len(seatings)][agent]})
        if not added:
            return table
        return {
            name: np.concatenate([column, [row.get(name, np.nan) for row in added]]) for name, column in table.items()
        }

    def evaluate(self, table: Outcomes | None = None) -> dict[str, float]:
        """The metrics of `table`, or of new episodes."""
        table = dict(table or self.episodes())
        policies = table.pop("policy")
        scored = np.isin(policies, self._scored)
        self.latest_returns = table["return"][scored]
        metrics = summarize(_rows(table, scored), "eval_") | {"eval_return_std": float(table["return"][scored].std())}
        if self._config.opponent:
            return metrics | self._outcomes(
                _rows(table, scored), _rows(table, np.char.startswith(policies, "opponent "))
            )
        for policy in np.unique(policies) if len(set(policies)) > 1 else ():
            metrics |= summarize(_rows(table, policies == policy), f"{policy}/eval_")
        return metrics

    def returns_of(self, stand_ins: Mapping[str, PolicyModule]) -> np.ndarray:
        """The scored returns with other policies in the place of some."""
        own = dict(self._policies)
        self._policies |= stand_ins
        try:
            table = self.episodes()
        finally:
            self._policies |= own
        return table["return"][np.isin(table["policy"], self._scored)]

    def _outcomes(self, ours: Outcomes, theirs: Outcomes) -> dict[str, float]:
        """A win is a higher return than every opponent's in that game."""
        best: dict[int, float] = {}
        for game, total in zip(theirs["id"], theirs["return"], strict=True):
            best[game] = max(total, best.get(game, -np.inf))
        margins = ours["return"] - [best.get(game, 0.0) for game in ours["id"]]
        sides = {f"{agent}/": margins[ours["agent"] == number] for number, agent in enumerate(self._lineup.seatings[0])}
        return {
            f"{prefix}eval_{outcome}_rate": float((sign * values > 0).mean())
            for prefix, values in ({"": margins} | sides).items()
            for outcome, sign in (("win", 1), ("loss", -1))
            if len(values)
        }

    def close(self) -> None:
        self._sampler.envs.close()


def _rows(table: Outcomes, which: np.ndarray) -> Outcomes:
    return {name: column[which] for name, column in table.items()}
