"""What a policy would do at each step of episodes that another one played."""

import dataclasses

import numpy as np
import torch

from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.errors import UserError
from rltrain.policy.module import PolicyModule
from rltrain.spaces import zeros
from rltrain.trees import Tree, assign, blank_rows

_BLOCK = 4096


@torch.no_grad()
def actions_along(module: PolicyModule, episodes: Episodes) -> Tree:
    """A column of its greedy actions, given the past as it was. Both they and the episodes' are in the env's units.

    Chunks begin at their episodes' starts. The observation after a termination gets no action.
    """
    total, on_arrays = episodes.offsets.item(-1), module.accelerator.on_arrays
    for name in (name for name in module.columns if name.startswith("infos") and name not in episodes.columns):
        raise UserError(f"This policy reads the env's {name}, which these episodes do not hold.")
    columns = {name: blank_rows(blank, total) for name, blank in module.outputs.items()}
    written = set(columns) - {"actions"}
    columns |= {name: episodes.columns[name] for name in module.columns if name not in written}
    columns["actions"] = on_arrays(module.pipeline.action_map.from_env, columns["actions"])
    columns["rewards"] = columns["rewards"].astype(np.float32)
    own, counts = dataclasses.replace(episodes, columns=columns), episodes.lengths + ~episodes.terminated
    views = module.pipeline.views | module.state_views
    if written & {view.column for view in views.values()}:  # a step then needs the one before it
        blocks = [episodes.starts[counts > t] + t for t in range(counts.max())]
    else:
        blocks = np.array_split(concatenated_ranges(episodes.starts, counts), 1 + total // _BLOCK)

    def act(raw: dict[str, Tree]) -> dict[str, Tree]:
        outputs = module.act_on(raw, None)
        return outputs | {"actions": module.pipeline.to_env(outputs["actions"])}

    chosen = zeros(module.spaces.action, total)
    for rows in blocks:
        outputs = on_arrays(act, {name: own.view(view, rows) for name, view in views.items()})
        assign(chosen, rows, outputs["actions"])
        for name in written & outputs.keys():
            assign(columns[name], rows, outputs[name])
    return chosen
