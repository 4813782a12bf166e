"""Sampling from envs that step on tensors. A fragment is gathered on the device, and the host waits only at its end."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.accelerate import Accelerator
from rltrain.episodes.columnar import Episodes
from rltrain.episodes.views import take
from rltrain.policy.actor import Actor
from rltrain.protocols import Arrivals, TensorBatch, Transition
from rltrain.sampling.lane import Lane
from rltrain.spaces import MASK, check_choices, split_mask
from rltrain.trees import Tree, all_finite, as_arrays, assign, blank_rows, leaves, tree_map

_EAGER_TICK_SECONDS = 5e-4


class Ticks:
    """Acts, steps the envs and writes both down. With a pure env, that is one compiled call for each tick."""

    def __init__(self, actor: Actor, envs: TensorBatch, accelerator: Accelerator) -> None:
        self.actor, self._envs, self._accelerator = actor, envs, accelerator
        self.now = accelerator.tensors({name: values for name, values in actor.inputs.items() if name != "noise"})
        self._tick = torch.zeros(1, dtype=torch.int64, device=accelerator.device)
        self._capacity = 0
        if envs.pure:
            accelerator.eager_acting_seconds = _EAGER_TICK_SECONDS

    def run(self, ticks: int) -> tuple[dict[str, Tree], Transition]:
        """The policy's outputs and the envs' steps, as [ticks * envs, ...]. The next call overwrites them."""
        noise = {"env": self._envs.draw(ticks)}
        if self.actor.noise:
            noise["actor"] = self.actor.noise.draw_many(ticks)
        if ticks > self._capacity:
            self._reserve(ticks, noise)
        assign(self._noise, slice(ticks), tree_map(torch.from_numpy, noise))
        self._tick.zero_()
        compiled = self._accelerator.compile
        if compiled not in self._calls:
            accelerate = self._accelerator
            self._calls[compiled] = (
                accelerate(self._whole_tick).loop() if self._envs.pure else accelerate(self._act).bind()
            )
        call = self._calls[compiled]
        if self._envs.pure:
            call(ticks)
        else:
            for noise_now in self._noise["env"][:ticks]:
                self._note(self._envs.advance(tree_map(Tensor.clone, call()), noise_now))  # an env may keep its action
        outputs, steps = tree_map(lambda log: log[:ticks].flatten(0, 1), (self._outputs, self._steps))
        return outputs, Transition(*steps)

    def _reserve(self, ticks: int, noise: dict[str, np.ndarray]) -> None:
        module, rows = self.actor.module, noise["env"].shape[1]
        obs, flags = module.columns["obs"], np.zeros(0, bool)
        logs = module.outputs, (obs, module.columns["rewards"], flags, flags, obs)
        self._outputs, self._steps = blank_rows(self._accelerator.tensors(logs), ticks, rows)
        self._noise = self._accelerator.tensors(tree_map(np.zeros_like, noise))
        self._capacity, self._calls = ticks, dict[bool, Callable[..., Tree]]()

    def _whole_tick(self) -> tuple[()]:
        with torch.no_grad():
            self._note(self._envs.advance(self._act(), self._noise_of("env")))
        return ()

    def _act(self) -> Tree:
        outputs = self.actor.act(self.now | ({"noise": self._noise_of("actor")} if "actor" in self._noise else {}))
        env_actions = outputs.pop("env_actions")
        tree_map(self._write, {name: self._outputs[name] for name in outputs}, outputs)  # a greedy policy gives fewer
        return env_actions

    def _note(self, step: Transition) -> None:
        tree_map(self._write, self._steps, step)
        assign(self.now, ..., {"obs": step.obs, "rewards": step.rewards, "first": step.terminated | step.truncated})
        self._tick.add_(1)

    def _noise_of(self, user: str) -> Tensor:
        return self._noise[user].index_select(0, self._tick)[0]

    def _write(self, log: Tensor, values: Tensor) -> None:
        log.index_copy_(0, self._tick, values.detach().to(log.dtype).unsqueeze(0))


class TensorLane(Lane):
    """On a GPU its tape is there too, but for the rewards and the ends, from which the host finds the episodes."""

    def attach(self, envs: TensorBatch, accelerator: Accelerator, earlier: Ticks | None, *, to_host: bool) -> None:
        """Call it once the first observations have been received."""
        self.ticks = earlier if earlier and earlier.actor is self.actor else Ticks(self.actor, envs, accelerator)
        self._on_device = not to_host and accelerator.device.type != "cpu"
        if self._on_device:
            columns = self._tape.columns
            columns |= accelerator.tensors({name: column for name, column in columns.items() if name != "rewards"})

    def sample(self, ticks: int) -> None:
        tape, inputs, now = self._tape, self.actor.inputs, self.ticks.now
        for name in now:
            latest = inputs[name] if name == "first" else tree_map(lambda leaf: leaf[tape.newest], tape.columns[name])
            assign(now[name], ..., tree_map(torch.as_tensor, latest))
        outputs, steps = self.ticks.run(ticks)
        if self._on_device:
            steps = Transition._make([steps.obs, *as_arrays(steps[1:-1]), steps.final_obs])
        else:
            outputs, steps = as_arrays(outputs), Transition(*as_arrays(steps))
        if "first" in inputs:
            inputs["first"][:] = (steps.terminated | steps.truncated)[-self._rows :]
        tape.extend(outputs, steps)
        if self._masked:
            able = tree_map(
                lambda mask: (mask.reshape(len(mask), -1) != 0).any(1).all()[None], split_mask(steps.obs)[1]
            )
            never = np.zeros(1, bool)
            self._check_mask(Arrivals(0, never, {MASK: as_arrays(able), "rest": never}, never, never, never, never))
        if self._continuous and not all_finite(self._gist(outputs["actions"])):
            # Whichever came first has caused the other.
            first_bad = min(_first_bad_row(leaf) for leaf in leaves(as_arrays(outputs["actions"])))
            before = slice(first_bad - first_bad % self._rows)
            self._check_env(
                as_arrays(tree_map(lambda leaf: leaf[before], {"obs": steps.obs, "rewards": steps.rewards}))
            )
            raise self._bad_action()

    def _check(self, episodes: Episodes) -> None:
        if not self._on_device:
            super()._check(episodes)
            return
        obs = episodes.columns["obs"]
        self._check_env({"obs": self._gist(obs), "rewards": episodes.columns["rewards"]})
        if self._choices is not None:
            check_choices(self._choices, self._gist(take(obs, episodes.step_rows)), np.arange(2))

    def _gist(self, column: Tree) -> Tree:
        """Of a column on the device, just the least and the greatest value of each entry. A NaN shows in those."""
        return as_arrays(tree_map(lambda leaf: torch.stack(leaf.aminmax(dim=0)), column)) if self._on_device else column


def _first_bad_row(values: Any) -> int:
    bad = ~np.isfinite(values).reshape(len(values), -1).all(1)
    return int(bad.argmax()) if bad.any() else len(values)
