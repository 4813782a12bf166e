"""A plain function, from a raw observation to an action, in the place of a policy."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.config.overriding import with_overrides
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.policy.module import PolicyModule
from rltrain.spaces import CENTRAL, MASK, Spaces, categories, space_tree, zeros
from rltrain.support.imports import import_object
from rltrain.trees import Tree, as_arrays, assign, leaves, tree_map


def names_a_rule(text: object) -> bool:
    return typed.LOCAL_CODE.fullmatch(str(text)) is not None


class Rule(PolicyModule):
    """`reference` is `file.py:name`. Unless it `clips`, an action beyond a Box's bounds is refused."""

    def __init__(
        self, name: str, reference: str, config: Config, spaces: Spaces, accelerator: Accelerator, *, clips: bool = True
    ) -> None:
        if reference.endswith(".py"):
            raise UserError(f"{reference} names a file. Add the function in it, as in {reference}:act.")
        plain = with_overrides(typed.to_dict(config), ["algorithm=random", "connector=[]", "normalize=false"])
        super().__init__(name, plain, spaces, accelerator)
        function = import_object(reference)
        if not callable(function) or inspect.isclass(function):
            raise UserError(f"{reference} is no function. Name one that takes an observation and returns an action.")
        self.reference, self._clips = reference, clips
        takes = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        self._call = lambda obs, info: function(obs, info=info) if "info" in takes else function(obs)

    def act_on(self, raw: Mapping[str, Tree], noise: torch.Tensor | None) -> dict[str, Tree]:
        observations, structure = as_arrays(raw["obs"]), space_tree(self.spaces.action)
        actions = zeros(self.spaces.action, rows := len(leaves(observations)[0]))
        for row in range(rows):
            obs = tree_map(lambda leaf, row=row: leaf[row].copy(), observations)
            if isinstance(obs, dict) and MASK in obs and not any(map(np.any, leaves(obs[MASK]))):
                continue  # padding, or a game that is over
            action = self._call(*self._as_the_env_gave(obs))
            try:
                assign(actions, row, tree_map(self._checked, structure, action))
            except UserError:
                raise
            except ValueError, TypeError, LookupError:
                raise UserError(
                    f"{self.reference} returned {action!r}, which is no action of {self.spaces.action}."
                ) from None
        return {"actions": self.pipeline.action_map.from_env(self.accelerator.tensors(actions))}

    def _as_the_env_gave(self, obs: Tree) -> tuple[Tree, dict[str, Any]]:
        added = (CENTRAL, *[MASK] * self.spaces.mask_from_info)
        if not isinstance(obs, dict) or obs.keys().isdisjoint(added):
            return obs, {}
        own = {key: value for key, value in obs.items() if key not in added}
        info = {MASK: obs[MASK]} if self.spaces.mask_from_info else {}
        return own["observation"] if list(own) == ["observation"] else own, info

    def _checked(self, space: Any, action: Any) -> np.ndarray:
        values = np.asarray(action, np.float64).reshape(space.shape)
        if not isinstance(space, Box):
            counts, starts = categories(space)
            if not ((values == values.round()) & (starts <= values) & (values < starts + counts)).all():
                raise ValueError
            return values
        if not np.isfinite(values).all():
            raise ValueError
        clipped = values.clip(space.low, space.high)
        if not (self._clips or np.allclose(clipped, values)):
            raise UserError(
                f"{self.reference} returned {action!r}, beyond all logged actions. Say what the limits are, with "
                "env.id or dataset.action_bounds."
            )
        return clipped if space.dtype.kind == "f" else clipped.round()
