"""A trained policy: saving it, loading it and acting with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rltrain import storage
from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.errors import UserError
from rltrain.policy_module import PolicyModule
from rltrain.sampling.actor import Actor
from rltrain.sampling.episode_stats import read_info
from rltrain.spaces import Spaces, space_from_state, space_to_state, with_mask, write_observation
from rltrain.trees import Tree, tree_map

POLICY_FILE = "policy.pt"
FORMAT_VERSION = 1


class Policy:
    """Raw observations in, env-ready actions out. It remembers the episode so far, until `reset`."""

    def __init__(self, module: PolicyModule, *, explore: bool = False, seed: int | None = None) -> None:
        self.module = module
        self._actor = Actor(module, 1, module.accelerator, np.random.default_rng(seed) if explore else None)
        self._first = True

    def reset(self) -> None:
        """Start a new episode: clear memory and lookback."""
        self._first = True

    def act(self, obs: Tree, *, reward: float | None = None, info: Mapping[str, Any] | None = None) -> Tree:
        """`reward` is what the previous action earned. It and `info` are needed only by a policy that reads them."""
        inputs, spaces = self._actor.inputs, self.module.spaces
        obs = with_mask(obs, info) if spaces.mask_from_info else obs
        write_observation(inputs["obs"], 0, obs, spaces.observation)
        for name in inputs:
            if name == "first":
                inputs[name][0] = self._first
            elif name == "rewards" and not self._first:
                inputs[name][0] = _required(reward, "reward")
            elif name.startswith("infos."):
                inputs[name][0] = read_info(_required(info, "info"), name.removeprefix("infos."), 0.0)
        self._first = False
        return tree_map(lambda actions: actions[0], self._actor()["env_actions"])


def _required(value: Any, name: str) -> Any:
    if value is None:
        raise UserError(f"This policy reads the env's {name}. Call policy.act(obs, {name}={name}).")
    return value


def save_policy(path: Path, modules: Mapping[str, PolicyModule]) -> None:
    policies = {
        name: {
            "config": typed.to_dict(module.config),
            "observation_space": space_to_state(module.spaces.observation),
            "action_space": space_to_state(module.spaces.action),
            "mask_from_info": module.spaces.mask_from_info,
            "weights": module.state_dict(),
        }
        for name, module in modules.items()
    }
    storage.save(path, {"policies": policies}, version=FORMAT_VERSION)


def load_modules(run_dir: str | os.PathLike[str], accelerator: Accelerator) -> dict[str, PolicyModule]:
    path = Path(run_dir) if Path(run_dir).is_file() else Path(run_dir, POLICY_FILE)
    if not path.is_file():
        raise UserError(f"There is no {POLICY_FILE} in {run_dir}. Give the folder that training printed at its end.")
    modules = {}
    for name, saved in storage.load(path, version=FORMAT_VERSION)["policies"].items():
        observation, action = space_from_state(saved["observation_space"]), space_from_state(saved["action_space"])
        spaces = Spaces(observation, action, saved["mask_from_info"])
        modules[name] = PolicyModule(name, typed.from_dict(saved["config"]), spaces, accelerator)
        modules[name].load_state_dict(saved["weights"])
    return modules


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    explore: bool = False,
    seed: int | None = None,
    device: str = "cpu",
    compile: bool = False,
) -> Policy:
    """The policy that a run saved. It acts greedily unless `explore` is set; `compile` pays over a million calls."""
    (module,) = load_modules(run_dir, Accelerator(device, compile=compile)).values()
    return Policy(module, explore=explore, seed=seed)
