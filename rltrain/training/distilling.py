"""Teaches one policy to act as another does, on the observations that it meets itself; Ross et al. 2011."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from rltrain.accelerate import Accelerator, FusedStep, Loss, Phase, Target
from rltrain.accelerate.optimizer import GuestAdam
from rltrain.config.registry import Registry
from rltrain.distributions import Categorical, normal
from rltrain.episodes.buffer import Batch
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.policy.algorithm import masked_mean
from rltrain.policy.connectors import Connector
from rltrain.policy.following import actions_along
from rltrain.policy.module import PolicyModule
from rltrain.trees import Tree, blank_rows, leaves, tree_map

ROUNDS = 5
_RATE, _ROWS = 4e-3, 256
_SPREAD, _ENTROPY = 0.2, 0.25  # leave it some exploration: of Box actions, and among choices
_MARGIN = 0.03  # by which the best action's value leads, in the run's unit of returns


class _Reads(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            self.seen.update(map(id, value if isinstance(value, list | tuple) else [value]))
        return func(*args, **kwargs or {})


def policy_weights(module: PolicyModule) -> list[torch.nn.Parameter]:
    """Those that learn, and that acting greedily touches. Its critic's may lie in the same block of memory."""
    algorithm = module.algorithm
    with torch.no_grad(), module.modes.unheard(), _Reads() as reads:
        algorithm.act(module.blank_observations(), None)
    return [weight for weight in algorithm.parameters() if weight.requires_grad and id(weight) in reads.seen]


def imitation_loss(module: PolicyModule, batch: Batch, wanted: Tree) -> Loss:
    algorithm: Any = module.algorithm
    obs = batch["obs"]
    if hasattr(algorithm, "action_values"):
        errors = -Categorical(algorithm.action_values(obs) / _MARGIN, obs.action_mask).log_prob(wanted)
    elif isinstance(space := module.setup.action_space, Box):
        noise = torch.rand(len(wanted), algorithm.noise_width, device=wanted.device)
        errors = _distance(algorithm.act(obs, None)["actions"], wanted)
        if algorithm.noise_width == math.prod(space.shape):
            spread = wanted + _SPREAD * normal(noise).view_as(wanted)
            spread = spread.clamp(-1, 1) if space.is_bounded() else spread
            errors = errors + 0.1 * _distance(algorithm.act(obs, noise)["actions"], spread)
    elif hasattr(algorithm, "action_distribution"):
        distribution = algorithm.action_distribution(obs)
        blurred = tree_map(lambda a: a + _SPREAD * torch.randn_like(a) if a.is_floating_point() else a, wanted)
        errors = -distribution.log_prob(blurred) - _ENTROPY * distribution.entropy()
    else:
        raise UserError(
            f"{module.config.algorithm} cannot be taught another policy's choices. Give it a method "
            "action_distribution or action_values, or start it from a run of its own kind."
        )
    return Loss(masked_mean(errors, batch["mask"]))


def _distance(actions: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Nearly the absolute error, which does not average the two sides of a rule's threshold."""
    errors = torch.nn.functional.smooth_l1_loss(actions.view_as(wanted), wanted, reduction="none", beta=0.02)
    return errors.reshape(len(errors), -1).mean(1)


def agreement(student: PolicyModule, wanted: Tree, episodes: Episodes, tolerance: float) -> float:
    """The share of steps at which its action is the wanted one. `tolerance` is a share of half a Box's range."""
    both = actions_along(student, episodes), wanted
    own, wanted = (student.accelerator.on_arrays(student.pipeline.action_map.from_env, actions) for actions in both)
    gaps = [gap.reshape(len(gap), -1) for gap in leaves(tree_map(np.subtract, own, wanted))]
    return (np.abs(np.hstack(gaps))[episodes.step_rows] <= tolerance).all(1).mean().item()


@contextlib.contextmanager
def lessons(student: PolicyModule) -> Iterator[Callable[[Episodes, Tree], None]]:
    """Gives a function to call `ROUNDS` times, with more episodes and a column of the actions that are wanted there."""
    for connector in (part for part in student.pipeline.connectors if type(part).to_env is not Connector.to_env):
        raise UserError(f"{type(connector).__name__} maps actions, so no other policy's can be taught. Leave it out.")
    spec, config = student.batch_spec(stored_states=False), student.config.warm_start
    columns = {name: (spec.columns or {})[name] for name in (spec.columns or {}) if name != "infos"}
    spec = dataclasses.replace(spec, batch_size=max(8, _ROWS // (spec.seq_len or 1)), columns=None)
    replay = Registry().get("buffer", "uniform")
    buffer = replay.build(replay.config_class(capacity=2 * config.env_steps + 100_000), spec)
    rate, device = torch.zeros((), device=student.accelerator.device), str(student.accelerator.device)
    optimizer = GuestAdam(policy_weights(student), lr=rate, max_grad_norm=1.0)
    step = FusedStep(
        [Phase("imitation", lambda batch: imitation_loss(student, batch, batch["wanted"]), [optimizer])],
        Accelerator(device, compile=False, cuda_graphs=False, replay_after=student.accelerator.replay_after),
        prepare=student.batches.prepare,
        training=student.modes.learning,
    )

    def teach(episodes: Episodes, wanted: Tree) -> None:
        given = as_its_own(student, episodes).columns
        own = {name: given.get(name, blank_rows(blank, len(given["rewards"]))) for name, blank in columns.items()}
        own["wanted"] = student.accelerator.on_arrays(student.pipeline.action_map.from_env, wanted)
        buffer.add(dataclasses.replace(episodes, columns=own))
        for _ in range(-(-config.updates // ROUNDS)):
            rate.fill_(_RATE * min(step.calls / 50, max(0, 1 - step.calls / config.updates)))
            step(buffer.sample())
        step.check_finite()

    with contextlib.closing(buffer):
        yield teach
    for target in (layer for layer in student.algorithm.modules() if isinstance(layer, Target)):
        target.update()


def as_its_own(module: PolicyModule, episodes: Episodes) -> Episodes:
    """With the actions in the policy's units."""
    actions = module.accelerator.on_arrays(module.pipeline.action_map.from_env, episodes.columns["actions"])
    return dataclasses.replace(episodes, columns=episodes.columns | {"actions": actions})
