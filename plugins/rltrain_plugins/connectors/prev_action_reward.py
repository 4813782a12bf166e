"""Shows the policy what it last did and what that earned."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, Dict

from rltrain import Connector, ConnectorSetup, Moments, UserError, View, setting, zero_unless
from rltrain.spaces import Flatten
from rltrain.trees import Tree, tree_map

_CLIP = 10.0


@dataclass(kw_only=True)
class PrevActionRewardConfig:
    actions: int = setting(1, "How many earlier actions", at_least=0, at_most=1024)
    rewards: int = setting(1, "How many earlier rewards", at_least=0, at_most=1024)


class PrevActionReward(Connector):
    """The observation becomes `{"obs": ..., "previous": [actions, rewards]}`, oldest first, choices one-hot."""

    takes_any_units = True

    def __init__(self, config: PrevActionRewardConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup)
        if not config.actions and not config.rewards:
            raise UserError("prev_action_reward has actions=0 and rewards=0. Raise one, or leave the connector out.")
        self.flatten = Flatten(setup.action_space)
        views = {"obs": View("obs")}
        if config.actions:
            shifts = f"{-config.actions}:-1"
            views |= {"actions": View("actions", shifts), "present": View("present", shifts)}
        if config.rewards:
            views["rewards"] = View("rewards", f"{-config.rewards}:-1")
        self.views = views
        self.moments = Moments((1,)) if setup.normalize and config.rewards else None
        previous = Box(-np.inf, np.inf, (config.actions * self.flatten.width + config.rewards,))
        self.observation_space = Dict({"obs": setup.observation_space, "previous": previous})

    def forward(self, **views: Tree) -> Tree:
        parts = []
        if "actions" in views:
            actions = self.flatten(tree_map(lambda leaf: leaf.flatten(0, 1), views["actions"]))
            parts.append(zero_unless(views["present"], actions.unflatten(0, views["present"].shape)).flatten(1))
        if "rewards" in views:
            rewards = views["rewards"].float()
            parts.append(rewards if self.moments is None else self.moments.standardize(rewards, _CLIP))
        return {"obs": views["obs"], "previous": torch.cat(parts, dim=1)}

    def observe(self, **views: Tree) -> None:
        if self.moments is not None:
            self.moments.add(views["rewards"][:, -1:])

    def prime(self, **views: Tree) -> None:
        if self.moments is not None:
            self.moments.prime(views["rewards"][:, -1:])
