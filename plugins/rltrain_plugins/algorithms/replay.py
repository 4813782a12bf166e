"""What off-policy algorithms share: the TD target, and the pace of updates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rltrain import AlgorithmSetup, Batch, Buffer, Problem, setting


@dataclass(kw_only=True)
class ReplayConfig:
    gamma: float = setting(0.99, "Discount", at_least=0, at_most=1)
    batch_size: int = setting(256, "Steps in a minibatch", at_least=1)
    replay_ratio: float = setting(1.0, "Updates for each step sampled, however many envs there are", above=0)
    learning_starts: int = setting(1000, "Steps to sample before the first update", at_least=0)


def head_start(problem: Problem) -> dict[str, Any]:
    """Logged steps can be learned from at once, and a policy from `init_from` needs no wild exploration."""
    chosen = {"algorithm.learning_starts": 0} if problem.data else {}
    return chosen if problem.inherited is None else chosen | {"algorithm.noise_hold": 1}


def td_target(batch: Batch, next_values: Tensor) -> Tensor:
    """r + discount * V(s'), all [B]. The discount is 0 after a termination, but not at a time limit."""
    assert next_values.shape == batch["rewards"].shape
    return batch["rewards"] + batch["discounts"] * next_values.detach()


def paced_batches(config: ReplayConfig, setup: AlgorithmSetup, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
    """`replay_ratio` batches for each step after the warm-up. Fractions carry over to the next iteration."""
    before = setup.counters.get("steps", 0)
    after = setup.counters["steps"] = before + fresh_steps
    done, due = (int(max(0, steps - config.learning_starts) * config.replay_ratio) for steps in (before, after))
    for _ in range(due - done):
        yield buffer.sample()
