"""QMIX (Rashid et al. 2018) and VDN (Sunehag et al. 2018): a team's value as a monotonic mix of its agents'."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn

from rltrain import (
    Adam,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
    Problem,
    Target,
    UserError,
    setting,
    zero_unless,
)
from rltrain_plugins.algorithms.critics import QNetwork, at_actions, critics_loss, next_value
from rltrain_plugins.algorithms.dqn import DQNConfig
from rltrain_plugins.algorithms.q_learner import ReplayQLearner


@dataclass(kw_only=True)
class QMIXConfig(DQNConfig):
    mixer: str = setting("qmix", "With vdn, the agents' values just add", choices=("qmix", "vdn"), inherited=True)
    mixer_width: int = setting(32, "Of the mixer's hidden layer", at_least=1, at_most=1024, inherited=True)
    team_size: int = setting(1, "How many agents share the policy; it follows from the env", at_least=1)
    batch_size: int = setting(256, "Agents' steps in a minibatch", at_least=1)
    replay_ratio: float = setting(0.05, "Updates for each agent's step", above=0)
    lr: float = setting(1e-3, "Adam's learning rate", at_least=0)
    epsilon_final: float = setting(0.05, "The share of random actions at the end of its decay", at_least=0, at_most=1)
    noise_hold: int = setting(1, "The most steps for which an agent keeps its exploration noise", at_least=1)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        size = {"algorithm.team_size": problem.agents, "algorithm.replay_ratio": 0.125 / problem.agents}
        rows = max(128, 8 * (problem.seq_len or 1))
        return super().suggest(problem) | size | {"algorithm.batch_size": rows * problem.agents}


class Mixer(nn.Module):
    """Two layers whose weights come from the state, and are never negative; section 4. [B, agents], [B, S] -> [B]."""

    def __init__(self, agents: int, state: int, width: int) -> None:
        super().__init__()
        self.widths = [agents * width, width, width, 1]
        self.hyper = nn.Sequential(nn.Linear(state, 2 * width), nn.ReLU(), nn.Linear(2 * width, sum(self.widths)))

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.hyper(state).split(self.widths, dim=1)
        hidden = (values.unsqueeze(2) * first.abs().unflatten(1, (values.shape[1], -1))).mean(1) + first_bias
        return (nn.functional.elu(hidden) * second.abs()).sum(1) + second_bias.squeeze(1)


class TeamValue(nn.Module):
    """The agents' shared network, and the mixer. The state is all that they observe, with any central entry."""

    def __init__(self, config: QMIXConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.q = QNetwork(setup, flatdim(setup.action_space), dueling=config.dueling)
        self.size, self.length, self.mixer = config.team_size, setup.seq_len or 1, None
        if config.mixer == "qmix":
            self.encoder = setup.encoder("mixer", central=True, memory=False)
            self.mixer = Mixer(self.size, self.size * self.encoder.width, config.mixer_width)

    def by_team(self, rows: Tensor) -> Tensor:
        """From rows in the order team, agent, time, to [teams * times, agents, ...]. Leftover rows are padding."""
        whole = len(rows) - len(rows) % (self.size * self.length)
        return rows[:whole].unflatten(0, (-1, self.size, self.length)).transpose(1, 2).flatten(0, 1)

    def forward(self, values: Tensor, obs: Observations, playing: Tensor) -> Tensor:
        """The team's value for each agent, from the values of those that are `playing`."""
        values = self.by_team(zero_unless(playing, values))
        if self.mixer is None:
            return values.mean(1)
        return self.mixer(values, self.by_team(zero_unless(playing, self.encoder(obs))).flatten(1))


class QMIX(ReplayQLearner):
    state_values: Any = None  # an agent's own values are no returns

    def __init__(self, config: QMIXConfig, setup: AlgorithmSetup) -> None:
        super().__init__(config, setup)
        self.team = TeamValue(config, setup)
        self.target = Target(self.team)
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        optimizer = Adam(self.team.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)
        self.step = setup.fuse(Phase("q", self.loss, [optimizer]))
        self.noise_width = 1 + flatdim(setup.action_space)
        self.updates_per_step = config.replay_ratio * config.team_size

    def action_values(self, obs: Observations) -> Tensor:
        return self.team.q(obs)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        if (size := getattr(buffer, "team_size", None)) != self.config.team_size:
            raise UserError(f"{size} agents share this policy. Pass algorithm.team_size={size} among its overrides.")
        return super().batches(buffer, fresh_steps)

    def loss(self, batch: Batch) -> Loss:
        """The squared TD error of the team's value, eq. 6, on the mean of the agents' rewards."""
        obs, next_obs, playing, by_team = batch["obs"], batch["next_obs"], batch["mask"] > 0, self.team.by_team
        own = {name: by_team(zero_unless(playing, batch[name])) for name in ("mask", "weights", "discounts", "rewards")}
        team = batch | {name: values.amax(1) for name, values in own.items()} | {"rewards": own["rewards"].mean(1)}
        with torch.no_grad():
            target_q = self.target.network.q(next_obs)
            best = next_value(target_q, self.team.q(next_obs) if self.config.double else target_q, next_obs.action_mask)
            next_values = self.target(best, next_obs, playing & (batch["discounts"] > 0))
        values = self.team(at_actions(self.team.q(obs), batch["actions"]), obs, playing)
        loss = critics_loss(team, values.unsqueeze(0), next_values)
        assert loss.priority is not None
        errors = loss.priority.view(-1, 1, self.team.length).expand(-1, self.team.size, -1).flatten()
        return loss._replace(priority=nn.functional.pad(errors, (0, len(playing) - len(errors))))
