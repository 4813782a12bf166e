"""Asynchronous PPO: it learns from steps that older weights took, and V-trace corrects for that.

Three policies meet here: mu, which acted; the one that an iteration starts from; and the one that is being updated.
V-trace bridges the first two. PPO's clip holds the last two together, as in Hilton et al. 2022, so that a long lag
does not use up the clip. Without lag this is PPO. `loss=impala` is the policy gradient of Espeholt et al. 2018.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain import AlgorithmSetup, Batch, Episodes, Loss, Observations, Problem, UserError, setting
from rltrain.trees import Tree
from rltrain_plugins.algorithms.actor_critic import ActorCritic, ActorCriticConfig, clipped_policy_loss, standardized
from rltrain_plugins.algorithms.advantages import vtrace


@dataclass(kw_only=True)
class APPOConfig(ActorCriticConfig):
    loss: str = setting("ppo", "PPO's clipped loss, or IMPALA's plain policy gradient", choices=("ppo", "impala"))
    rho_clip: float = setting(1.0, "The most weight that V-trace gives a step", above=0)
    trace_clip: float = setting(1.0, "The most of a later step's error that it passes back through a step", above=0)

    def __post_init__(self) -> None:
        if self.trace_clip > self.rho_clip:
            raise UserError(
                f"V-trace needs algorithm.trace_clip={self.trace_clip:g} to be at most "
                f"algorithm.rho_clip={self.rho_clip:g}. Lower the first, or raise the second."
            )

    def suggest(self, problem: Problem) -> dict[str, Any]:
        """Nothing holds IMPALA's policy near its data, so it learns from each step once."""
        impala = {"algorithm.epochs": 1, "algorithm.entropy_weight": 0.01} if self.loss == "impala" else {}
        return super().suggest(problem) | impala


class APPO(ActorCritic):
    config: APPOConfig

    def __init__(self, config: APPOConfig, setup: AlgorithmSetup) -> None:
        super().__init__(config, setup)
        self.revisit = setup.revisit(self.log_probs_and_values)

    def log_probs_and_values(self, obs: Observations, actions: Tree) -> Tensor:
        distribution, values = self.distribution_and_values(obs)
        return torch.stack([distribution.log_prob(actions), values], dim=1)

    def process(self, episodes: Episodes) -> None:
        """`logp` is what the worker wrote down, so the ratios also cover its older statistics and memory."""
        config, rows = self.config, episodes.step_rows
        logp, values = self.revisit(episodes).T.copy()
        log_ratios = np.zeros(len(logp))
        log_ratios[rows] = (logp - episodes.columns["logp"])[rows]
        clips = {"rho_clip": config.rho_clip, "trace_clip": config.trace_clip}
        targets = vtrace(episodes, values, log_ratios, gamma=config.gamma, gae_lambda=config.gae_lambda, **clips)
        returns, advantages = (column.astype(np.float32) for column in targets)
        episodes.columns |= {"start_logp": logp, "values": values, "returns": returns, "advantages": advantages}
        self.log_explained_variance(returns[rows], (returns - values)[rows])
        self.metrics.add("rho", np.exp(np.minimum(log_ratios[rows], math.log(config.rho_clip))).mean())

    def loss(self, batch: Batch) -> Loss:
        (distribution, values), mask = self.distribution_and_values(batch["obs"]), batch["mask"]
        logp, advantages = distribution.log_prob(batch["actions"]), batch["advantages"]
        log_ratio = (logp - batch["start_logp"]) * mask
        advantages = standardized(advantages, mask) if self.config.normalize_advantages else advantages
        if self.config.loss == "impala":
            policy_loss = -self.rho(logp.detach(), batch) * advantages * logp
        else:
            clipped = clipped_policy_loss(log_ratio, advantages, clip=self.clip)
            policy_loss = self.rho(batch["start_logp"], batch) * clipped
        value_loss = (values - batch["returns"]).square()
        return self.total_loss(policy_loss, value_loss, distribution.entropy(), log_ratio, mask)

    def rho(self, logp: Tensor, batch: Batch) -> Tensor:
        return (logp - batch["logp"]).clamp(max=math.log(self.config.rho_clip)).exp()
