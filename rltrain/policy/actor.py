"""Acting: history, connectors, model and sampling as one compiled call."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rltrain.accelerate import Accelerator
from rltrain.accelerate.recording import Untraceable, record
from rltrain.episodes.views import PRESENT, follows_observations
from rltrain.policy.connectors import zero_unless
from rltrain.policy.module import PolicyModule
from rltrain.policy.networks import Observations
from rltrain.policy.noise import ColoredNoise, Noise
from rltrain.policy.pipeline import select
from rltrain.trees import Tree, assign, blank_rows, leaves, tree_map


class ActingStep:
    """A pure function from what just arrived, and each viewed column's recent past, to outputs and the new past."""

    def __init__(self, module: PolicyModule) -> None:
        self._module = module
        self._views = module.pipeline.views | module.state_views
        self._columns = module.columns | {"rewards": np.zeros(0, np.float32), PRESENT: np.zeros(0, bool)}
        self._depths = {view.column: view.lookback for view in self._views.values() if view.lookback}

    def blank_inputs(self, rows: int) -> dict[str, Tree]:
        """`obs`, and whichever of `first`, `rewards` and named infos the views need."""
        viewed = [view.column for view in self._views.values()]
        names = [name for name in viewed if name in ("obs", "rewards") or name.startswith("infos.")]
        inputs = {name: blank_rows(self._columns[name], rows) for name in names}
        return inputs | ({"first": np.zeros(rows, bool)} if self._depths else {})

    def blank_history(self, rows: int) -> dict[str, Tree]:
        return {column: blank_rows(self._columns[column], rows, depth) for column, depth in self._depths.items()}

    def __call__(
        self, inputs: Mapping[str, Tree], history: Mapping[str, Tree]
    ) -> tuple[dict[str, Tree], dict[str, Tree]]:
        raw, past, now = self.look(inputs, history)
        outputs = self._module.act_on(raw, inputs.get("noise"))
        now |= outputs
        history = {column: _push(old, now[column]) if column in now else old for column, old in past.items()}
        return outputs | {"env_actions": self._module.pipeline.to_env(outputs["actions"])}, history

    def look(self, inputs: Mapping[str, Tree], history: Mapping[str, Tree]) -> tuple[dict[str, Tree], ...]:
        """Each view, and the past and the present that they were taken from."""
        past, now = dict(history), dict(inputs)
        if "rewards" in past:
            past["rewards"] = _push(past["rewards"], now.pop("rewards"))
        if past:
            past = zero_unless(~inputs["first"], past)
        raw = {}
        for name, view in self._views.items():
            if view.column == PRESENT:
                like = leaves(inputs["obs"])[0]
                now[PRESENT] = like.new_ones(len(like), dtype=torch.bool)
            if not view.stacked:
                raw[name] = now[view.column]
                continue
            window, positions = past[view.column], [shift + view.lookback for shift in view.shifts]
            if follows_observations(view.column):
                window = tree_map(lambda old, new: torch.cat([old, new.unsqueeze(1)], 1), window, now[view.column])
            raw[name] = tree_map(lambda leaf, at=positions: select(leaf, at), window)
        return raw, past, now


def _push(past: Tree, newest: Tree) -> Tree:
    return tree_map(lambda old, new: torch.cat([old[:, 1:], new.unsqueeze(1)], dim=1), past, newest)


def acting_parameters(module: PolicyModule) -> list[torch.nn.Parameter]:
    """Those that acting reads, which leaves out SAC's critics, say. All, where acting could branch on the data."""
    step, noise = ActingStep(module), np.full((2, module.algorithm.noise_width), 0.5, np.float32)
    arguments = module.accelerator.tensors((step.blank_inputs(2) | {"noise": noise}, step.blank_history(2)))
    try:
        with torch.no_grad():
            read = {
                memory.untyped_storage().data_ptr()
                for memory in record(step, arguments, module.accelerator.device).captured
            }
    except Untraceable:
        return list(module.parameters())
    return [weight for weight in module.parameters() if weight.untyped_storage().data_ptr() in read]


class Actor:
    """Acts on a fixed number of rows. Write to `inputs`, then call it. Without an `rng` it acts greedily.

    Row i is slot i, unless a number of `slots` is given: then `inputs["slots"]` says whose history each row has, and
    that number itself marks a row as padding.
    """

    def __init__(
        self,
        module: PolicyModule,
        rows: int,
        accelerator: Accelerator,
        rng: np.random.Generator | None,
        slots: int | None = None,
    ) -> None:
        self.module, self._step, self._accelerator = module, ActingStep(module), accelerator
        self.inputs = self._step.blank_inputs(rows)
        history = self._step.blank_history(rows if slots is None else slots + 1)
        if history and slots is not None:
            self.inputs["slots"] = np.zeros(rows, np.int64)
        if rng is not None:
            self.inputs["noise"] = np.zeros((rows, module.algorithm.noise_width), np.float32)
        self._history = accelerator.tensors(history)
        self._on_cpu, self._result = accelerator.device.type == "cpu", None
        self._calls: dict[bool, Callable[[], Tree]] = {}
        self.restart(rng)

    def restart(self, rng: np.random.Generator | None) -> None:
        """As new, but for what has been compiled."""
        tree_map(lambda values: values.fill(0), self.inputs)
        tree_map(torch.Tensor.zero_, self._history)
        self.noise: Noise | None = None
        if rng is not None:
            values, color = self.inputs["noise"], self.module.algorithm.noise_color
            self.noise = (
                ColoredNoise(values, rng, color) if color else Noise(values, rng, self.module.algorithm.noise_hold)
            )

    def __call__(self) -> dict[str, Tree]:
        """The algorithm's outputs, and `env_actions`. The next call may overwrite them."""
        if self.noise:
            self.noise.draw()
        call = self._calls.get(self._accelerator.compile)
        if call is None:
            tensors = tree_map(torch.from_numpy, self.inputs)
            call = self._calls[self._accelerator.compile] = self._accelerator(self.act).bind(tensors)
        result = call()
        if result is not self._result or not self._on_cpu:
            self._result, self._arrays = result, tree_map(lambda tensor: tensor.numpy(force=True), result)
        return self._arrays

    def act(self, inputs: dict[str, Tree]) -> dict[str, Tree]:
        """The call itself, as tensor code."""
        with torch.no_grad():
            slots = inputs.get("slots", ...)
            outputs, history = self._step(inputs, tree_map(lambda past: past[slots], self._history))
            assign(self._history, slots, history)
        return outputs

    def peek(self) -> Observations:
        """What the algorithm would be given at the next call, which this leaves as it would be."""
        raw, *_ = self._step.look(self._accelerator.tensors(self.inputs), self._history)
        return self.module.batches.observations(raw)

    def take_over(self, other: Actor) -> None:
        """Go on with the episodes of another actor of as many rows."""
        self.inputs["first"][:] = other.inputs["first"]
        assign(self._history, ..., other._history)

    def state_dict(self) -> dict[str, Any]:
        pending = {name: self.inputs[name].copy() for name in ("first", "slots") if name in self.inputs}
        return {
            "history": leaves(self._history),
            "pending": pending,
            **(self.noise.state_dict() if self.noise else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for leaf, saved in zip(leaves(self._history), state["history"], strict=True):
            leaf.copy_(saved)
        for name, values in state["pending"].items():
            self.inputs[name][:] = values
        if self.noise:
            self.noise.load_state_dict(state)
