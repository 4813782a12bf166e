"""The settings of `env=gymnasium`."""

from dataclasses import dataclass
from typing import Any

from rltrain import setting


@dataclass(kw_only=True)
class GymnasiumConfig:
    id: str | None = setting("CartPole-v1", "A Gymnasium id, module:Name-v0, or maze.py:Maze")
    kwargs: dict[str, Any] = setting({}, "Arguments of the env; max_episode_steps adds a time limit")
    wrappers: list[Any] = setting([], "Innermost first: Name, file.py:Name or {id: Name, kwargs: {...}}")
    native: bool = setting(True, "Use the env's own vector implementation where it has one")
    autoreset: str | None = setting(
        None, "When a vector env resets an env, if it does not say", choices=("next_step", "same_step", "disabled")
    )
    only_one: bool = setting(False, "The vector env can be made only once in a process, so evaluation shares it")
    info_mask: bool = setting(True, "Obey an action_mask that comes in the info")
    method_mask: bool = setting(True, "Obey the env's method action_masks(), if it has one")
    privileged: list[str] = setting([], "Keys of a Dict observation that only critics see")
    own_statistics: bool = setting(False, "Allow wrappers that normalise, which evaluation and export then lack")
    seed_bits: int = setting(
        31, "Of the seeds that single envs get; many simulators take an int32", at_least=8, at_most=32
    )
    processes: int | None = setting(
        None, "That share the stepping of single envs; by default more than 1 only where no number changes", at_least=1
    )
