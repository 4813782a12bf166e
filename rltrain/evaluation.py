"""Evaluation, on envs and random streams of its own."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from rltrain.accelerate import Accelerator
from rltrain.config.schema import Config
from rltrain.metrics import summarize
from rltrain.policy_module import PolicyModule
from rltrain.protocols import Agent, BatchedEnv, EnvSource
from rltrain.sampling.sampler import Sampler, SamplerSettings
from rltrain.seeding import derive_seed, global_generators

_ENDLESS_HORIZON = 10_000


class Evaluator:
    """Every evaluation of a run meets the same env seeds, so their returns differ by the policy alone."""

    def __init__(
        self,
        config: Config,
        source: EnvSource,
        policies: Mapping[str, PolicyModule],
        groups: Mapping[str, Sequence[Agent]],
        horizon: int | None,
    ) -> None:
        self._episodes, self._seed = config.eval.episodes, derive_seed(config.seed, "evaluation")
        horizon = config.eval.horizon or horizon
        self._may_be_endless = horizon is None and source.time_limit is None
        self._settings = SamplerSettings(
            num_envs=min(config.eval.num_envs, config.eval.episodes),
            explore=config.eval.explore,
            horizon=_ENDLESS_HORIZON if self._may_be_endless else horizon,
            info_metrics=config.metrics.info,
            env_kwargs=config.eval.env_kwargs,
        )
        device = next(iter(policies.values())).accelerator.device
        with global_generators(self._seed):
            self._sampler = Sampler(source, policies, groups, self._settings, Accelerator(str(device), compile=False))

    def episodes(self) -> dict[str, np.ndarray]:
        """Each env plays a fixed share of the episodes: taking the first to finish would favour short ones."""
        num_envs = self._settings.num_envs
        shares = (self._episodes + np.arange(num_envs)[::-1]) // num_envs
        counted: list[dict[str, float]] = []
        with global_generators(self._seed):
            self._sampler.reset(self._seed)
            while shares.any():
                for finished in self._sampler.sample(ticks=20).finished.values():
                    for i, env in enumerate(finished["env"]):
                        if shares[env]:
                            shares[env] -= 1
                            counted.append({name: values[i] for name, values in finished.items()})
        return {name: np.array([episode[name] for episode in counted]) for name in counted[0]}

    def evaluate(self) -> dict[str, float]:
        episodes = self.episodes()
        if self._may_be_endless and (episodes["length"] == _ENDLESS_HORIZON).any():
            self._may_be_endless = False
            logging.getLogger("rltrain").warning(
                "The env has no time limit, so evaluation episodes were cut at %d steps. Set eval.horizon to change that.",
                _ENDLESS_HORIZON,
            )
        return summarize(episodes, "eval_") | {"eval_return_std": float(episodes["return"].std())}

    @property
    def envs(self) -> BatchedEnv:
        return self._sampler.envs

    def close(self) -> None:
        self._sampler.envs.close()
