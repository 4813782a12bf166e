"""One update as one compiled call: losses, gradients, clipping, optimisers and target updates."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rltrain.accelerate.accelerator import Accelerator
from rltrain.accelerate.allocator import keep_freed_memory
from rltrain.accelerate.optimizer import Optimizer
from rltrain.accelerate.pooling import Exchange, Pooling
from rltrain.accelerate.totals import Totals
from rltrain.episodes.buffer import Batch
from rltrain.errors import NonFiniteError, UserError


class Loss(NamedTuple):
    """What a phase's loss returns: the scalar to minimise, and what else it found on the way."""

    value: Tensor
    metrics: Mapping[str, Tensor] = {}
    """Scalars, logged as their mean over the updates."""
    priority: Tensor | None = None
    """One value per row, such as the absolute TD error, for prioritized replay."""


@dataclass(frozen=True)
class Phase:
    """A loss and the optimisers that it moves. It sees the weights as the phases before it left them."""

    name: str
    loss: Callable[[Batch], Loss]
    optimizers: Sequence[Optimizer]
    then: Callable[[], object] | None = None
    """Runs after the optimisers, such as a target update."""
    every: int = 1
    """The phase runs on every n-th step."""

    def __post_init__(self) -> None:
        for optimizer in (optimizer for optimizer in self.optimizers if not isinstance(optimizer, Optimizer)):
            raise UserError(
                f"The phase '{self.name}' has a {type(optimizer).__module__}.{type(optimizer).__name__}, which is no "
                "rltrain.Optimizer. Use rltrain.Adam or rltrain.AdamW, or an object with `weights`, `step(gradients)`, "
                "`state_dict` and `load_state_dict`."
            )


class FusedStep:
    """Calling it with a batch runs the phases that are due, and returns the rows' priorities if a phase gave any."""

    def __init__(
        self,
        phases: Sequence[Phase],
        accelerator: Accelerator,
        *,
        prepare: Callable[[Batch], Batch] = dict,
        finish_priority: Callable[[Tensor, Batch], Tensor] = lambda priority, _: priority,
        training: Callable[[], AbstractContextManager[Any]] = nullcontext,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        """`prepare` turns a raw batch into what the losses see. They run inside `training`, after an eager `before`."""
        keep_freed_memory()
        self._training, self._before = training, before
        self.phases = phases
        self.calls = 0
        self._prepare, self._finish_priority, self._accelerator = prepare, finish_priority, accelerator
        self._period = math.lcm(*(phase.every for phase in phases))
        due = [tuple(i for i, phase in enumerate(phases) if call % phase.every == 0) for call in range(self._period)]
        self._due = due
        self._by_call = {1: self._variants(1)}
        """For each number of learners that share its batches."""
        self._totals = {phase.name: Totals(accelerator.device) for phase in phases}

    def __call__(self, batch: Batch) -> Tensor | None:
        self._before()
        self.calls += 1
        exchange = Exchange.current.get()
        learners = exchange.peers.size if exchange else 1
        if learners not in self._by_call:
            self._by_call[learners] = self._variants(learners)
        result = self._by_call[learners][self.calls % self._period](batch)
        return None if type(result) is tuple else result

    def measure(self, raw: Batch) -> dict[str, float]:
        """Every phase's loss and metrics on a batch, without learning from it."""
        metrics: dict[str, Tensor] = {}
        with torch.no_grad():
            batch = self._prepare(self._accelerator.tensors(raw))
            for phase in self.phases:
                metrics |= _metrics(phase, phase.loss(batch))
        return {name: float(value) for name, value in metrics.items()}

    def latest(self, name: str) -> float:
        """A metric of the last step. On a GPU this waits for that step."""
        return next(totals.latest(name) for totals in self._totals.values() if name in totals.names)

    def check_finite(self) -> None:
        """Raise if a loss has been NaN or infinite since the metrics were last taken."""
        for phase, totals in self._totals.items():
            if not math.isfinite(totals.loss.item()):
                bad = ", ".join(name for name, mean in totals.means().items() if not math.isfinite(mean))
                raise NonFiniteError(
                    f"The {phase} loss became NaN or infinite by update {self.calls} (not finite: {bad}). "
                    "Lower the learning rate, and leave normalize=true."
                )

    def take_metrics(self) -> dict[str, float]:
        """The mean of each metric since the last time."""
        means: dict[str, float] = {}
        for totals in self._totals.values():
            means |= totals.means()
            totals.table.zero_()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {
            "calls": self.calls,
            "optimizers": [[optimizer.state_dict() for optimizer in phase.optimizers] for phase in self.phases],
            "metrics": [{"names": totals.names, "table": totals.table} for totals in self._totals.values()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.calls = state["calls"]
        for phase, optimizers, metrics in zip(self.phases, state["optimizers"], state["metrics"], strict=True):
            for optimizer, saved in zip(phase.optimizers, optimizers, strict=True):
                optimizer.load_state_dict(saved)
            self._totals[phase.name].names = metrics["names"]
            self._totals[phase.name].table.copy_(metrics["table"])

    def _variants(self, learners: int) -> list[Callable[[Batch], Any]]:
        accelerator = self._accelerator

        def variant(due: tuple[int, ...]) -> Callable[[Batch], Any]:
            run = functools.partial(self._run, due, learners)
            if learners > 1 and accelerator.device.type == "cuda":  # NCCL's calls stay out of CUDA graphs
                return lambda batch: run(accelerator.tensors(batch))
            return accelerator(run, can_wait=False)

        variants = {due: variant(due) for due in set(self._due)}
        return [variants[due] for due in self._due]

    def _run(self, due: tuple[int, ...], learners: int, raw: Batch) -> Tensor | tuple[()]:
        batch, pooling = self._prepare(raw), Pooling(learners) if learners > 1 else None
        result: Tensor | tuple[()] = ()
        for phase in (self.phases[i] for i in due):
            with torch.enable_grad(), self._training(), pooling or nullcontext():
                loss = phase.loss(batch)
            groups = [optimizer.weights for optimizer in phase.optimizers]
            weights, metrics = [weight for group in groups for weight in group], _metrics(phase, loss)
            gradients = _gradients(pooling.outcome(loss.value) if pooling else loss.value, weights)
            with torch.no_grad():
                if pooling:
                    means = pooling.means([*gradients.values(), *map(pooling.outcome, metrics.values())])
                    metrics = dict(zip(metrics, means[len(gradients) :], strict=True))
                    gradients = dict(zip(gradients, means, strict=False))
                self._totals[phase.name].add(metrics)
                for optimizer, group in zip(phase.optimizers, groups, strict=True):
                    frozen = [(weight, weight.clone()) for weight in group if not weight.requires_grad]
                    if len(frozen) < len(group):
                        optimizer.step([gradients[weight] for weight in group])
                    for weight, before in frozen:  # momentum would carry it on
                        weight.copy_(before)
                if phase.then:
                    phase.then()
                if loss.priority is not None:
                    result = self._finish_priority(loss.priority.detach(), raw)
        return result


def _gradients(loss: Tensor, weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Zeros for a weight that is frozen, or that the loss does not depend on."""
    moving = [weight for weight in weights if weight.requires_grad]
    found = torch.autograd.grad(loss, moving, materialize_grads=True) if moving else ()
    frozen = {weight: torch.zeros_like(weight) for weight in weights if not weight.requires_grad}
    return frozen | dict(zip(moving, found, strict=True))


def _metrics(phase: Phase, loss: Loss) -> dict[str, Tensor]:
    return {f"{phase.name}_loss": loss.value, **loss.metrics}
