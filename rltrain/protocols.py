"""What the core asks of envs and runners."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from rltrain.config.schema import Config
from rltrain.episodes.buffer import Stateful
from rltrain.episodes.columnar import Episodes
from rltrain.policy.lineup import Agent, Lineup, Seat
from rltrain.policy.module import PolicyModule
from rltrain.spaces import Spaces
from rltrain.trees import Tree, tree_map

__all__ = [
    "Agent",
    "Arrivals",
    "BatchedEnv",
    "EnvRequest",
    "EnvSource",
    "Lineup",
    "Runner",
    "RunnerSetup",
    "Sample",
    "Seat",
    "TensorBatch",
    "Transition",
]

Company = Literal["samplers", "jobs", "callbacks", "none"]
"""Whom envs must reckon with, the first that applies: other samplers, as in a worker or in evaluation; a sweep's other
jobs; the user's callbacks or loggers, which can reach into them; or nobody."""


class Arrivals(NamedTuple):
    """Observations that reach one policy's agents. A slot is one agent in one env. The arrays may be reused."""

    group: int
    slots: np.ndarray
    obs: Tree
    rewards: np.ndarray
    """What each slot's previous action earned."""
    terminated: np.ndarray
    truncated: np.ndarray
    first: np.ndarray
    """Whether the observation opens an episode."""
    infos: Sequence[Mapping[str, Any]] | None = None
    games: np.ndarray | None = None
    """With several agents, [rows, 2]: the number of each row's game, unique across the envs, and its env time."""


@dataclass(frozen=True, kw_only=True)
class EnvRequest:
    """The envs that an `EnvSource` is asked to make."""

    num_envs: int
    groups: Sequence[Sequence[Seat]] = ()
    """The seats of each policy, in the order of their slots. A single-agent env has one group, with a slot an env."""
    horizon: int | None = None
    """Truncate and reset after this many steps."""
    infos: bool = False
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Laid over the env's configured kwargs."""
    device: str = "cpu"
    """Where the policy is."""
    company: Company = "samplers"


class BatchedEnv(Protocol):
    """Many envs behind one call. It resets them itself.

    Games may have an attribute `unplayed`. Where evaluation has set it to a list, they append
    (game, env, agent, reward) for what an agent is paid before its first action, and for one that ends without any.
    """

    env_steps: int
    """Real steps so far."""
    turn_based: bool
    """Whether only one agent of an env acts at a time."""

    def reset(self, seed: int) -> Sequence[Arrivals]: ...
    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        """Take an action for each row of each group's last arrivals. Those for final observations are ignored."""

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def restore(self, state: dict[str, Any]) -> bool:
        """Put every env back where it was, and say whether that worked. If not, a `reset` follows."""

    def close(self) -> None: ...


class Transition(NamedTuple):
    """One step of every env, as tensors in the spaces' shapes and dtypes. An env that ends is reset within it."""

    obs: Tree
    """After any reset."""
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    final_obs: Tree
    """Before any reset. Only the rows that ended are read."""

    def arrivals(self) -> Sequence[Arrivals]:
        """The same step, as `BatchedEnv.step` gives it."""
        obs, rewards, terminated, truncated, final_obs = tree_map(lambda leaf: leaf.numpy(force=True), self)
        ended = terminated | truncated
        slots, never = np.flatnonzero(ended), np.zeros_like(ended)
        now = Arrivals(0, np.arange(len(ended)), obs, rewards, never, never, ended)
        finals = tree_map(lambda leaf: leaf[slots], (final_obs, rewards, terminated, truncated & ~terminated, never))
        return (Arrivals(0, slots, *finals), now) if len(slots) else (now,)


class TensorBatch(BatchedEnv, Protocol):
    """A single agent's envs that also step on tensors of the request's device, and then give no infos.

    A sampler calls `advance` in place of `step` where the class has it, and counts `env_steps` for it.
    """

    pure: bool
    """Whether `advance` is tensor code that keeps its state in place, and so can be compiled with the policy."""

    def draw(self, ticks: int) -> np.ndarray:
        """The noise of the coming steps: float32 of shape [ticks, envs, any width]."""

    def advance(self, actions: Tree, noise: Tensor) -> Transition:
        """The tensors that it returns may be reused."""


class EnvSource(Protocol):
    """The `env` plugin: `factory(config, maker)`, where `maker` is the factory given to `rltrain.train`, if any.

    It can add `spec`, the Gymnasium `EnvSpec` that rebuilds the very same env, which recordings then carry.

    One whose simulators are costly adds `reserve(num_envs, kwargs)`, which opens the one that the next `make` takes and
    returns its count, with `close()` and these: `num_envs`, if a request cannot choose the count; `only_one`, if all
    requests get the same simulator; `device`, that of its tensors.
    """

    name: str
    time_limit: int | None

    def agents(self) -> Mapping[Agent, Spaces]: ...
    def make(self, request: EnvRequest) -> BatchedEnv: ...


class Sample(NamedTuple):
    """What a runner collected in one iteration."""

    episodes: Mapping[str, Episodes]
    """By policy. Flat columns cannot mix agents with unlike spaces."""
    finished: Mapping[str, Mapping[str, np.ndarray]]
    """By policy, where any episodes ended: their `return`, `length` and info metrics; `env`, `agent` (as an index
    into the lineup's agents) and `id`."""
    env_steps: int
    pace: int | None = None
    """The steps that algorithms' schedules should count, where that is not the number of fresh ones: 0 for a
    dataset's."""

    @staticmethod
    def joined(samples: Sequence[Sample]) -> Sample:
        """Those of several workers or learners, as one."""
        if len(samples) == 1:
            return samples[0]
        episodes = {name: Episodes.concatenate(parts) for name, parts in _by_key([s.episodes for s in samples]).items()}
        finished = {
            name: {key: np.concatenate(columns) for key, columns in _by_key(tables).items()}
            for name, tables in _by_key([sample.finished for sample in samples]).items()
        }
        paces = [sample.pace for sample in samples if sample.pace is not None]
        return Sample(episodes, finished, sum(sample.env_steps for sample in samples), sum(paces) if paces else None)


def _by_key(mappings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            values.setdefault(key, []).append(value)
    return values


@dataclass(frozen=True, kw_only=True)
class RunnerSetup:
    """What a runner is built from. `env` is `None` in an offline run that names no env."""

    config: Config
    env: EnvSource | None
    log: Callable[[str, float], None]
    """Adds a value to the run's metrics."""
    company: Company = "samplers"
    """That of envs which the runner steps in this process."""


class Runner(Stateful, Protocol):
    """The `runner` plugin: `factory(config, RunnerSetup)`.

    It can add `fragment_length`, the most steps of one env in a sample, and `data`, the `DataSize` of its dataset.
    """

    steps_per_action: int
    """Env steps for each call of the policy, or 0 for a runner that steps no env."""
    horizon: int | None

    def agents(self) -> Mapping[Agent, Spaces]: ...
    def start(self, policies: Mapping[str, PolicyModule], lineup: Lineup) -> None: ...
    def sample(self) -> Sample: ...
    def sync(self) -> None:
        """Take up the policies' new weights and statistics."""

    def evaluate(self) -> dict[str, float]:
        """The runner's own share of an evaluation, such as errors on held-out data."""

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]: ...
    def close(self) -> None: ...
