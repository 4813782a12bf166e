"""Overrides on top of a config that is already resolved: a saved run's, or the run's own for one of its policies."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from rltrain.config import compose, typed
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.registry import LIST_KINDS, SINGLE_KINDS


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
