"""A task that only memory solves."""

from typing import Any

import gymnasium as gym

from rltrain import UserError


class DelayedCue(gym.Env):
    """Shows one of `cues` symbols, then `delay` blanks, then a question. Naming the cue then pays 1, and a miss -1.

    Observations from 0 to `cues - 1` are the cues, `cues` is the blank, and `cues + 1` the question.
    """

    def __init__(self, cues: int = 2, delay: int = 10) -> None:
        if cues < 2 or delay < 0:
            raise UserError(
                f"DelayedCue has cues={cues} and delay={delay}. Give at least 2 cues and a delay of 0 or more."
            )
        self.observation_space = gym.spaces.Discrete(cues + 2)
        self.action_space = gym.spaces.Discrete(cues)
        self._cues, self._delay = cues, delay
        self._cue = self._time = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(self._cues)), 0
        return self._cue, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        blank, question = self._cues, self._cues + 1
        if self._time > self._delay:
            return blank, 1.0 if action == self._cue else -1.0, True, False, {}
        self._time += 1
        return question if self._time > self._delay else blank, 0.0, False, False, {}
