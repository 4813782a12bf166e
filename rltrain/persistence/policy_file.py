"""The saved policy: each policy's config, spaces and weights, and which agents it plays."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.config.schema import Config
from rltrain.errors import UserError, unknown
from rltrain.persistence import seal, sources
from rltrain.persistence.layout import CHECKPOINTS_FOLDER, CONFIG_FILE, POLICY_FILE
from rltrain.persistence.migrations import VERSION, current_state
from rltrain.persistence.seal import SEAL_KEY, Seal
from rltrain.persistence.sources import Sources
from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.policy.rule import names_a_rule
from rltrain.spaces import Spaces, space_from_state, space_to_state
from rltrain.support import states
from rltrain.trees import flattened

_OF_A_POLICY = ("plugins", "algorithm", "model", "connector", "buffer")


def seal_of(module: PolicyModule, copies: Sources) -> dict[str, Any]:
    """The files that decide how it acts are pinned: those of its own parts, and what they import."""
    config, values = module.config, module.config_values
    parts = [config.algorithm, config.model, *config.connector]
    plugins = [file for file in config.plugins if file in (part.plugin.package for part in parts)]
    deciding = {"plugins": plugins} | {kind: values[kind] for kind in ("algorithm", "model", "connector")}
    return seal.make(values, copies, pinned=list(map(str, sources.needed_by(deciding))))


def policy_state(
    modules: Mapping[str, PolicyModule],
    policy_of: Mapping[Agent, str],
    trained: Sequence[str],
    seals: Mapping[str, Any],
) -> dict[str, Any]:
    policies = {
        name: {
            "config": module.config_values,
            SEAL_KEY: seals[name],
            "observation_space": space_to_state(module.spaces.observation),
            "action_space": space_to_state(module.spaces.action),
            "mask_from_info": module.spaces.mask_from_info,
            "weights": module.state_dict(),
        }
        for name, module in modules.items()
    }
    return {"policies": policies, "policy_of": list(policy_of.items()), "trained": list(trained)}


def admitted_config(saved: Mapping[str, Any], file: Path, plugins: Sequence[str] | None = None) -> dict[str, Any]:
    """A stored policy's config, once it may be built. The user's own `plugins` take the place of its files."""
    stamp = Seal(saved.get(SEAL_KEY), saved["config"], file, run_directory(file))
    # Acting needs no logger or callback, so their plugins need not be installed.
    values = saved["config"] | {"logger": {}, "callback": {}}
    if plugins is not None:
        return stamp.admit(values | {"plugins": []}, used=_OF_A_POLICY) | {"plugins": list(map(os.fspath, plugins))}
    return stamp.admit(values, used=_OF_A_POLICY, pinned=stamp.facts.get("pinned", values["plugins"]))


def run_directory(file: Path) -> Path:
    folder = file.resolve().parent
    return folder.parent if folder.name == CHECKPOINTS_FOLDER or _is_in_a_run(folder) else folder


def _is_in_a_run(folder: Path) -> bool:
    return (folder.parent / CONFIG_FILE).exists() and not (folder / CONFIG_FILE).exists()


_latest: dict[str, Config] = {}


def _typed_config(values: dict[str, Any]) -> Config:
    """Typing takes five times as long as the rest of a load, and all the files of a run share their config."""
    key = repr(values)
    if values["plugins"] or "${" in key or key not in _latest:  # a local plugin or a variable may have changed
        _latest.clear()
        _latest[key] = typed.from_dict(values)
    return _latest[key]


class PolicyFile:
    """Opens a run directory's policy, or a file in it such as `best.zip` or a checkpoint."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path) if Path(path).is_file() else Path(path, POLICY_FILE)
        if names_a_rule(path):
            raise UserError(f"{path} is a rule, and this takes a run. Make one with init_from={path}.")
        if not self.path.is_file():
            raise UserError(f"There is no {POLICY_FILE} in {path}. Give the folder that training printed at its end.")
        state, version = states.load_with_version(self.path, version=VERSION)
        state.pop("run", None)  # of a checkpoint, only the policies count
        if not {"policies", "policy_of", "trained"} <= state.keys():
            raise UserError(f"{self.path} holds no policy. Give a run's folder, its best.zip or a checkpoint.")
        state = current_state(state, version)
        self._policies: dict[str, Any] = state["policies"]
        self.policy_of: dict[Agent, str] = dict(state["policy_of"])
        self.trained: list[str] = state["trained"]

    @property
    def weights(self) -> dict[str, dict[str, Any]]:
        return {name: saved["weights"] for name, saved in self._policies.items()}

    def hyperparameters(self) -> dict[str, float]:
        """Of the first policy that was trained, as they last were."""
        return self.weights[self.trained[0]]["hyperparameters._extra_state"]["values"]

    def policy_for(self, agent: Agent) -> str:
        if agent in self.policy_of or len(self._policies) == 1:
            return self.policy_of.get(agent) or next(iter(self._policies))
        raise unknown(f"agent in {self.path}:", str(agent), map(str, self.policy_of))

    def config_values(self, name: str) -> dict[str, Any]:
        return admitted_config(self._policies[name], self.path)

    def settings(self, name: str, keys: Collection[str]) -> dict[str, Any]:
        """Those of the dotted keys that it has."""
        saved = self._policies[name]
        settings = saved["config"].get("usual", {}) | flattened(saved["config"])
        return self._seal(name).admit({key: settings[key] for key in keys if key in settings})

    def groups(self, name: str, groups: Collection[str]) -> dict[str, Any]:
        """Whole groups of its config, with what a migration adds to them."""
        config = self._policies[name]["config"]
        usual = {key: value for key, value in config.get("usual", {}).items() if key.partition(".")[0] in groups}
        return self._seal(name).admit({group: config[group] for group in groups}) | {"usual": usual}

    def outline(self, name: str) -> dict[str, Any]:
        """The options that it selects, as text that is only to be compared."""
        config = self._policies[name]["config"]
        names = {kind: config[kind]["name"] for kind in ("algorithm", "model", "env")}
        return names | {"connector": list(config["connector"]), "env.id": config["env"].get("id")}

    def _seal(self, name: str) -> Seal:
        saved = self._policies[name]
        return Seal(saved.get(SEAL_KEY), saved["config"], self.path, run_directory(self.path))

    def spaces(self, name: str) -> Spaces:
        saved = self._policies[name]
        observation, action = space_from_state(saved["observation_space"]), space_from_state(saved["action_space"])
        return Spaces(observation, action, saved["mask_from_info"])

    def module(self, name: str, accelerator: Accelerator, plugins: Sequence[str] | None = None) -> PolicyModule:
        values = admitted_config(self._policies[name], self.path, plugins)
        module = PolicyModule(name, _typed_config(values), self.spaces(name), accelerator)
        module.load_state_dict(self._policies[name]["weights"])
        return module

    def modules(self, accelerator: Accelerator, plugins: Sequence[str] | None = None) -> dict[str, PolicyModule]:
        return {name: self.module(name, accelerator, plugins) for name in self._policies}

    def initialize(self, module: PolicyModule, name: str, *, hyperparameters: bool = False) -> None:
        """Start `module` from the saved weights and statistics. Networks that were not saved stay fresh."""
        saved, own = self._policies[name], module.state_dict()
        spaces, connectors = self.spaces(name), [part.plugin.name for part in module.config.connector]
        if not spaces.fits(module.spaces):  # other action bounds too: the same output would mean another action
            raise UserError(f"{self.path} is for {spaces}, but this env has {module.spaces}.")
        if connectors != list(saved["config"]["connector"]):
            raise UserError(
                f"{self.path} needs its connectors. Pass connector=[{','.join(saved['config']['connector'])}]."
            )
        if module.config.normalize != (normalize := self.settings(name, ["normalize"])["normalize"]):
            raise UserError(f"{self.path} would act otherwise in other units. Pass normalize={str(normalize).lower()}.")
        wanted = [key for key in own if hyperparameters or not key.startswith("hyperparameters.")]
        weights = {key: saved["weights"][key] for key in wanted if key in saved["weights"]}
        unfit = [key for key, value in weights.items() if getattr(value, "shape", 0) != getattr(own[key], "shape", 0)]
        fresh, loaded = (
            {key.split(".")[1] for key in wanted if key.startswith("algorithm.") and (key in weights) == found}
            for found in (False, True)
        )
        unused = {key.split(".")[1] for key in saved["weights"] if key.startswith("algorithm.") and key not in own}
        if unfit or loaded & (fresh | unused) or (fresh and not loaded):
            config = saved["config"]
            raise UserError(
                f"The weights in {self.path} do not fit this run's networks. They were trained with "
                f"algorithm={config['algorithm']['name']} and the model {config['model']}. Use those."
            )
        if fresh:
            logging.getLogger("rltrain").info(
                "%s has no %s; starting those afresh.", self.path, ", ".join(sorted(fresh))
            )
        module.load_state_dict(weights, strict=False)
