"""One batch of counters, behind each library's interface. All reuse their arrays, as simulators do.

Env `i` shows `100 i + 10 episode + t` and pays `t`. Its even episodes terminate at `t = 2 + i % 2`, and its odd ones
meet a time limit at `t = 3`.
"""

import types

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

NUMBER = Box(0, np.inf, (1,))


def of_library(module, *bases):
    return type("Base", bases, {"__module__": module})


class Counters:
    single_observation_space, single_action_space = NUMBER, Discrete(2)
    closed = False

    def __init__(self, num_envs=2, device=None, render_mode=None):
        self.num_envs, self.place, self.render_mode = num_envs, device, render_mode
        self.t, self.episode = np.zeros((2, num_envs), int)
        self.shown = np.zeros((num_envs, 1), np.float32)

    def out(self, values):
        return values if self.place is None else torch.as_tensor(values, device=self.place)

    def observe(self):
        self.shown[:, 0] = 100 * np.arange(self.num_envs) + 10 * self.episode + self.t
        return self.out(self.shown)

    def begin(self, rows):
        self.t[rows], self.episode[rows] = 0, self.episode[rows] + 1

    def restart(self):
        self.t[:] = self.episode[:] = 0
        return self.observe()

    def move(self, actions):
        assert actions.shape == (self.num_envs, *self.single_action_space.shape)
        assert isinstance(actions, np.ndarray) if self.place is None else actions.device.type == self.place
        self.t += 1
        odd = self.episode % 2 == 1
        return self.t.astype(np.float32), ~odd & (self.t == 2 + np.arange(self.num_envs) % 2), odd & (self.t == 3)

    def same_step(self, actions):
        """Also the final observations, if any env ended."""
        rewards, terminated, truncated = self.move(actions)
        final = self.observe() + 0 if (terminated | truncated).any() else None
        self.begin(terminated | truncated)
        return self.observe(), self.out(rewards), self.out(terminated), self.out(truncated), final

    def reset(self, *, seed=None, options=None):
        return self.restart(), {}

    def render(self):
        return np.zeros((self.num_envs, 4, 4, 3), np.uint8)

    def close(self):
        self.closed = True


class Undeclared(Counters):
    """It subclasses nothing."""

    def step(self, actions):
        *result, final = self.same_step(actions)
        info = {"t": result[1], "log": {"level": 7.0}}
        return *result, info if final is None else info | {"final_obs": final}


class SameStep(Undeclared, VectorEnv):
    metadata, max_episode_steps = {"autoreset_mode": AutoresetMode.SAME_STEP}, 3


class Lossy(SameStep):
    def step(self, actions):
        return *self.same_step(actions)[:-1], {}


class NextStep(Counters, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def restart(self):
        self.ended = np.zeros(self.num_envs, bool)
        return super().restart()

    def step(self, actions):
        results = [part * ~self.ended for part in self.move(actions)]
        self.begin(self.ended)
        self.ended = results[1] | results[2]
        return self.observe(), *map(self.out, results), {}


class Disabled(Counters, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.DISABLED}

    def reset(self, *, seed=None, options=None):
        if not options:
            return self.restart(), {}
        rows = np.asarray(options["reset_mask"])
        self.begin(rows)
        self.rewards[rows] = 0
        return self.observe(), {}

    def step(self, actions):
        self.rewards, *ends = self.move(actions)
        return self.observe(), self.out(self.rewards), *map(self.out, ends), {}


class Isaac(Counters, of_library("isaaclab.envs.manager_based_rl_env", gym.Env)):
    """Its extras are one dict that lasts, and it cannot be made twice."""

    single_observation_space = Dict(policy=NUMBER, critic=NUMBER)
    single_action_space = Box(-np.inf, np.inf, (2,))
    made = 0

    def __init__(self, num_envs=2, device="cpu", old=False):
        Isaac.made += 1
        super().__init__(num_envs, device)
        self.cfg, self.extras = types.SimpleNamespace(**{} if old else {"compute_final_obs": False}), {}

    def reset(self, seed=None, env_ids=None, options=None):
        return {"policy": self.restart(), "critic": -self.observe()}, self.extras

    def step(self, actions):
        assert actions.dtype == torch.float32
        obs, *result, final = self.same_step(actions)
        if final is not None and getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {"policy": final, "critic": -final}
        return {"policy": obs, "critic": -obs}, *result, self.extras


class ManiSkill(Counters, of_library("mani_skill.vector.wrappers.gymnasium", VectorEnv)):
    auto_reset = True

    def step(self, actions):
        *result, final = self.same_step(actions)
        ended = result[2] | result[3]
        return *result, {} if final is None else {"final_observation": final, "_final_observation": ended}


class BareManiSkill(Counters, of_library("mani_skill.envs.sapien_env", gym.Env)):
    def reset(self, seed=None, options=None):
        if options:
            self.begin(options["env_idx"].numpy())
        return self.observe() if options else self.restart(), {}

    def step(self, actions):
        results = self.move(actions)
        return self.observe(), *map(self.out, results), {}


class Brax(Counters, of_library("brax.envs.wrappers.gym")):
    single_observation_space = None
    single_action_space = Box(-1, 1, (1,))

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.observation_space = self.action_space = Box(-1, 1, (num_envs, 1))

    def seed(self, seed):
        self.key = seed

    def reset(self):
        return self.restart()

    def step(self, actions):
        obs, rewards, terminated, truncated, _ = self.same_step(actions)
        return obs, rewards, 1.0 * (terminated | truncated), {"truncation": 1.0 * truncated}


class Playground(Counters, of_library("mujoco_playground._src.wrapper_torch")):
    single_observation_space, single_action_space, num_actions = None, Box(-1, 1, (1,)), 1

    def reset(self):
        return {"state": self.restart(), "privileged_state": -self.observe()}

    def step(self, actions):
        obs, rewards, terminated, truncated, _ = self.same_step(actions)
        info = {"time_outs": 1.0 * truncated}
        return {"state": obs, "privileged_state": -obs}, rewards, 1.0 * (terminated | truncated), info


class Puffer(of_library("pufferlib.pufferlib")):
    single_observation_space, single_action_space = NUMBER, Discrete(2)

    def __init__(self, num_envs, emulated=False):
        self.num_agents, self.emulated = num_envs, emulated
        self.inner = (NextStep if emulated else Lossy)(num_envs)

    def reset(self, seed=None):
        return self.inner.restart(), []

    def step(self, actions):
        return *self.inner.step(actions)[:-1], [{"score": 1}]


class One(gym.Env):
    """One of the counters. Only the action `t % 2` is legal."""

    observation_space, action_space = NUMBER, Discrete(2)

    def __init__(self, index, mask=None):
        self.index, self.mask = index, mask
        if mask == "method":
            self.action_masks = lambda: np.eye(2, dtype=bool)[self.t % 2]

    def observe(self):
        info = {"action_mask": np.eye(2, dtype=np.int8)[self.t % 2]} if self.mask == "info" else {}
        return np.float32([100 * self.index + 10 * self.episode + self.t]), info | {"t": self.t}

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = 0, 0 if seed is not None else self.episode + 1
        return self.observe()

    def step(self, action):
        assert self.mask is None or action == self.t % 2 or self.t > 2
        self.t += 1
        (obs, info), odd = self.observe(), self.episode % 2 == 1
        return obs, float(self.t), not odd and self.t == 2 + self.index % 2, odd and self.t == 3, info


def looped(num_envs=2, mode="NextStep", mask=None):
    return gym.vector.SyncVectorEnv([lambda i=i: One(i, mask) for i in range(num_envs)], autoreset_mode=mode)


def five():
    return SameStep(5)
