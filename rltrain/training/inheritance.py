"""The settings that a run takes from `init_from`, where the user has not given others."""

import dataclasses
from collections.abc import Collection

from rltrain.config import keys, typed
from rltrain.config.overriding import with_values
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.persistence.policy_file import PolicyFile
from rltrain.persistence.saved_run import GIVEN_IN_PYTHON
from rltrain.trees import flattened


def with_inherited(config: Config, saved: PolicyFile, chosen: Collection[str]) -> Config:
    """`chosen` are the keys of the user's overrides, among them `env.id` where the env was given in Python."""
    name = next(iter(saved.policy_of.values()))
    if groups := _inherited_groups(config, saved, name, chosen):
        values, theirs = typed.to_dict(config), saved.groups(name, [*groups, *["plugins"] * (not config.plugins)])
        own = {key: value for key, value in flattened(values).items() if key not in config.unset}
        values |= theirs
        selected = [part.plugin for part in typed.from_dict(values).parts]
        for key in (key for key in own if key.partition(".")[0] in groups and not key.endswith(".name")):
            if not keys.exists(key, selected):
                raise UserError(f"{key} does not fit the {key.partition('.')[0]} of {saved.path}. Select that too.")
            keys.assign(values, key, own[key])
        config = typed.from_dict(values, frozenset(key for key in config.unset if key.partition(".")[0] not in groups))
    # Weights mean the same only in the same layers and units, whatever the defaults are by now.
    settings = saved.settings(name, sorted(config.unset.intersection(shaping_keys(config))))
    return dataclasses.replace(with_values(config, settings), unset=config.unset.difference(settings))


def shaping_keys(config: Config) -> list[str]:
    return [
        "normalize",
        *(key for part in (config.model, config.algorithm, *config.connector) for key in part.inherited),
    ]


def _inherited_groups(config: Config, saved: PolicyFile, name: str, chosen: Collection[str]) -> list[str]:
    theirs = saved.outline(name)
    groups = ["connector"] if theirs["connector"] and not config.connector and "connector" not in chosen else []
    if config.model.plugin.name == "auto" != theirs["model"] and "model" not in chosen:
        groups.append("model")
    same_kind = config.env.plugin.name == theirs["env"] or "env" not in chosen
    if "env.id" in config.unset and "env.id" not in chosen and same_kind and theirs["env.id"]:
        if theirs["env.id"] == GIVEN_IN_PYTHON:
            raise UserError(f"The env of {saved.path} was given in Python. Pass it again, or name one with env.id.")
        groups.append("env")
    return groups
