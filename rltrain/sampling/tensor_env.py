"""An env that is written as pure tensor functions, so that it can be batched and compiled."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete, Space
from torch import Tensor

from rltrain.errors import UserError
from rltrain.spaces import space_tree
from rltrain.trees import Tree, tree_map


class TensorEnv:
    """One env, with no batch axis. rltrain batches it with `torch.vmap`, resets it, and compiles it with the policy.

    All that changes in an episode is in `state`, a tensor or a dict of them. All chance comes from `noise`, which holds
    `noise_width` uniform numbers in [0, 1). Choose with `torch.where`, since an `if` cannot differ between envs.
    """

    observation_space: Space
    action_space: Space
    noise_width: int = 0
    max_episode_steps: int | None = None

    def reset(self, noise: Tensor) -> Tree:
        """An episode's first state."""
        raise NotImplementedError

    def step(self, state: Tree, action: Tree, noise: Tensor) -> tuple[Tree, Any, Any]:
        """The next state, the reward, and whether the episode has terminated. The action is in the env's units."""
        raise NotImplementedError

    def observe(self, state: Tree) -> Tree:
        return state

    def render(self, state: Tree) -> np.ndarray | None:
        """A picture, for videos. It gets one env's state on the CPU, and need not be tensor code."""
        return None


def as_gymnasium(env: TensorEnv | type[TensorEnv]) -> gym.Env:
    """An ordinary env, with the time limit, for other tools."""
    env = env() if isinstance(env, type) else env
    if not isinstance(env, TensorEnv):
        raise UserError(f"as_gymnasium takes an rltrain.TensorEnv, not a {type(env).__name__}.")
    single = _Single(env)
    return gym.wrappers.TimeLimit(single, env.max_episode_steps) if env.max_episode_steps else single


class _Single(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, env: TensorEnv) -> None:
        self.tensor_env, self.observation_space, self.action_space = env, env.observation_space, env.action_space
        self.render_mode = "rgb_array" if type(env).render is not TensorEnv.render else None
        self.state: Tree = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = tree_map(_own_tensor, self.tensor_env.reset(self._noise()))
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = tree_map(lambda space, part: torch.tensor(_array(space, part)), space_tree(self.action_space), action)
        state, reward, terminated = self.tensor_env.step(self.state, action, self._noise())
        self.state = tree_map(_own_tensor, state)
        return self._observe(), float(reward), bool(terminated), False, {}

    def render(self) -> Any:
        return self.tensor_env.render(self.state)

    def _noise(self) -> Tensor:
        return torch.from_numpy(self.np_random.random(self.tensor_env.noise_width, np.float32))

    def _observe(self) -> Tree:
        def value(space: Space, part: Any) -> Any:
            array = _array(space, _own_tensor(part).numpy())
            return array[()] if isinstance(space, Discrete) else array

        return tree_map(value, space_tree(self.observation_space), self.tensor_env.observe(self.state))


def _own_tensor(value: Any) -> Tensor:
    """A copy, since `step` may change its state in place, and `reset` may return a constant."""
    return torch.as_tensor(value).detach().clone()


def _array(space: Any, value: Any) -> np.ndarray:
    return np.asarray(value, space.dtype).reshape(space.shape)
