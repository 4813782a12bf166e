"""One acting step as a module with flat, named tensors, which is all that ONNX can take."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.policy.actor import ActingStep
from rltrain.policy.module import PolicyModule
from rltrain.spaces import CENTRAL
from rltrain.trees import Tree, blank_rows, leaves, leaves_like, tree_map

STATE, NEXT = "state.", "next_"


class FlatStep(nn.Module):
    """Takes the tensors of `blank_inputs` in order, and returns those of `output_names`."""

    def __init__(self, module: PolicyModule) -> None:
        super().__init__()
        self.module, self._step = module, ActingStep(module)
        inputs, history = self._step.blank_inputs(0), self._step.blank_history(0)
        self._input_names = {column: _names(tree, _input_name(column)) for column, tree in inputs.items()}
        self._state_names = {column: _names(tree, _state_name(column)) for column, tree in history.items()}
        blanks = flat(self._input_names, inputs) | flat(self._state_names, history)
        # Only critics read the central state. As in `Policy.act`, they get zeros.
        self._hidden = {name: torch.from_numpy(blank) for name, blank in blanks.items() if _is_central(name)}
        self._blanks = {name: blank for name, blank in blanks.items() if name not in self._hidden}
        self.states = [name for name in leaves(self._state_names) if name in self._blanks]
        with torch.no_grad():
            self._action_names = _names(self._step(*self._trees(self._tensors(1)))[0]["env_actions"], "action")
        self.actions: list[str] = leaves(self._action_names)
        self.output_names = [*self.actions, *(NEXT + name for name in self.states)]

    def blank_inputs(self, rows: int) -> dict[str, np.ndarray]:
        return blank_rows(self._blanks, rows)

    def observation_inputs(self, obs: Tree) -> dict[str, Any]:
        return {name: leaf for name, leaf in flat(self._input_names["obs"], obs).items() if name in self._blanks}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, history = self._step(*self._trees(tensors))
        states = flat(self._state_names, history)
        return (*flat(self._action_names, outputs["env_actions"]).values(), *(states[name] for name in self.states))

    def _tensors(self, rows: int) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, self.blank_inputs(rows).values()))

    def _trees(self, tensors: tuple[Tensor, ...]) -> tuple[Tree, Tree]:
        rows = tensors[0].shape[0]
        values = dict(zip(self._blanks, tensors, strict=True))
        values |= {name: torch.zeros(rows, *like.shape[1:], dtype=like.dtype) for name, like in self._hidden.items()}
        return tree_map(lambda name: values[name], (self._input_names, self._state_names))


def flat(names: Tree, values: Tree) -> dict[str, Any]:
    return dict(zip(leaves(names), leaves_like(names, values), strict=True))


def _names(tree: Tree, name: str) -> Tree:
    """The tree with each leaf's path in its place, such as `obs.position` or `action.0`."""
    if isinstance(tree, dict):
        return {key: _names(item, f"{name}.{key}") for key, item in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_names(item, f"{name}.{index}") for index, item in enumerate(tree))
    return name


def _input_name(column: str) -> str:
    """As the arguments of `Policy.act`."""
    return "reward" if column == "rewards" else column.replace("infos.", "info.", 1)


def _state_name(column: str) -> str:
    return STATE + column.replace("state.", "memory.", 1)


def _is_central(name: str) -> bool:
    return f"{name.removeprefix(STATE)}.".startswith(f"obs.{CENTRAL}.")
