"""Overrides on top of a config that is already resolved: a saved run's, or the run's own for one of its policies."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from rltrain.config import arguments, compose, keys, references, typed
from rltrain.config.problem import Problem
from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS, Registry
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.trees import flattened

_RESUMABLE = (
    *("stop.", "eval.", "checkpoint.", "metrics.every_steps", "metrics.window", "logger", "callback", "objective"),
    *(
        "device",
        "threads",
        "learners",
        "compile",
        "precision",
        "plugins",
        "env.id",
        "env.processes",
        "env.wrappers",
        "dataset.path",
        "runner.address",
    ),
)


def check_resumable(overrides: Sequence[str], config: Config, run_dir: object) -> None:
    """A setting that is a reference, such as a password, may be given again."""
    secret = [f"{references.dotted(path)}." for path in config.all_references]
    for key in (compose.parse(override).key_or_group for override in overrides):
        if not key.startswith(_RESUMABLE) and f"{key}." not in secret:
            raise UserError(
                f"{key} cannot change in a resumed run. To go on with other settings, start a new run with "
                f"init_from={run_dir}."
            )


def with_overrides(saved: Mapping[str, Any], overrides: Sequence[str], unset: frozenset[str] = frozenset()) -> Config:
    values = copy.deepcopy(dict(saved))
    parsed = list(map(compose.parse, arguments.with_named_parts(overrides, values["plugins"])))
    selections = {item.key_or_group: item for item in parsed if item.key_or_group in SINGLE_KINDS + LIST_KINDS}
    if selections:
        plugins = next((item.value() for item in parsed if item.key_or_group == "plugins"), values["plugins"])
        base = {
            "algorithm": f"algorithm={values['algorithm']['name']}",
            "plugins": f"plugins={arguments.literal(plugins)}",
        }
        lines = base | {kind: str(item.input_line) for kind, item in selections.items()}
        fresh = typed.from_composed(compose.compose(list(lines.values())))
        fresh_values = typed.to_dict(fresh)
        # Another algorithm brings its usual buffer and model.
        for kind in [*selections, *(("buffer", "model") if "algorithm" in selections else ())]:
            values[kind] = fresh_values[kind]
            unset |= {key for key in fresh.unset if key.startswith(f"{kind}.")}
    for item in parsed:
        if item.is_sweep_override() or item.is_delete() or item.key_or_group == "experiment":
            raise UserError(
                f"'{item.input_line}' cannot be laid over a resolved config. Give plain key=value settings."
            )
        if item.key_or_group not in selections:
            keys.assign(values, item.key_or_group, item.value())
            unset = frozenset(key for key in unset if not f"{key}.".startswith(f"{item.key_or_group}."))
    return typed.from_dict(values, unset)


def with_values(config: Config, changes: Mapping[str, Any]) -> Config:
    """A new config. Keys that its parts do not have are passed over."""
    values, selected = typed.to_dict(config), [part.plugin for part in config.parts]
    for key in (key for key in changes if keys.exists(key, selected)):
        keys.assign(values, key, changes[key])
    return typed.from_dict(values, config.unset)


def with_suggestions(config: Config, problem: Problem) -> Config:
    """The defaults that the parts choose for this problem. The user's values and plugins' `usual` ones come first."""
    selected = [part.plugin for part in config.parts]
    suggested: dict[str, Any] = {}
    for part in sorted(config.parts, key=lambda part: part is config.algorithm):
        if hasattr(part.config, "suggest"):
            own = part.config.suggest(problem)
            if foreign := [key for key in own if not keys.exists(key, selected)]:
                keys.check_suggested(foreign, part, selected, Registry(config.plugins))
            suggested |= {key: value for key, value in own.items() if not keys.is_declined(key, part.plugin, selected)}
    free = config.unset.difference(*(flattened(plugin.usual) for plugin in selected))
    changes = {key: value for key, value in suggested.items() if key in free}
    return with_values(config, changes) if changes else config
