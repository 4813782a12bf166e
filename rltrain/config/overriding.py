"""Overrides on top of a config that is already resolved: a saved run's, or the run's own for one of its policies."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from rltrain.config import compose, typed
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.registry import LIST_KINDS, SINGLE_KINDS

_RESUMABLE = (
    *("stop.", "eval.", "checkpoint.", "metrics.every_steps", "metrics.window", "logger", "callback", "objective"),
    *(
        "device",
        "threads",
        "compile",
        "precision",
        "plugins",
        "env.id",
        "env.wrappers",
        "dataset.path",
        "runner.address",
    ),
)


def check_resumable(overrides: Sequence[str], run_dir: object) -> None:
    for key in (compose.parse(override).key_or_group for override in overrides):
        if not key.startswith(_RESUMABLE):
            raise UserError(
                f"{key} cannot change in a resumed run. To go on with other settings, start a new run with "
                f"init_from={run_dir}."
            )


def with_overrides(saved: Mapping[str, Any], overrides: Sequence[str]) -> Config:
    values = copy.deepcopy(dict(saved))
    parsed = [compose.parse(override) for override in overrides]
    selections = {item.key_or_group: item for item in parsed if item.key_or_group in SINGLE_KINDS + LIST_KINDS}
    if selections:
        base = {"algorithm": f"algorithm={values['algorithm']['name']}", "plugins": f"plugins={values['plugins']}"}
        lines = base | {kind: str(item.input_line) for kind, item in selections.items()}
        fresh = typed.to_dict(typed.from_composed(compose.compose(list(lines.values()))))
        # Another algorithm brings its usual buffer and model.
        for kind in [*selections, *(("buffer", "model") if "algorithm" in selections else ())]:
            values[kind] = fresh[kind]
    for item in parsed:
        if item.is_sweep_override() or item.is_delete() or item.key_or_group == "experiment":
            raise UserError(
                f"'{item.input_line}' cannot be laid over a resolved config. Give plain key=value settings."
            )
        if item.key_or_group not in selections:
            *path, key = item.key_or_group.split(".")
            node = values
            for name in path:
                node = node.setdefault(name, {})
                if not isinstance(node, dict):
                    raise UserError(f"'{item.input_line}' cannot work: {name} has no settings under it.")
            node[key] = item.value()
    return typed.from_dict(values)
