"""Time episode slices and steps: `python benchmarks/episode_slices.py rltrain|rllib` prints µs per operation as JSON.

Run it with an interpreter that has the library. It starts no Ray cluster.
"""

import argparse
import importlib
import json
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

MODULES = {
    "rltrain": ("rltrain", "rltrain"),
    "rllib": ("ray.rllib.env.single_agent_episode", "ray.rllib.env.multi_agent_episode"),
}
AGENTS = ("a", "b", "c")
SLICE_STEPS = 20
OBSERVATION = np.zeros(4, np.float32)


def play_alone(episode: Any, steps: int) -> None:
    episode.add_env_reset(OBSERVATION)
    for _ in range(steps):
        episode.add_env_step(OBSERVATION, 1, 1.0, extra_model_outputs={"logp": -0.7})


def play_together(episode: Any, steps: int) -> None:
    episode.add_env_reset(observations=dict.fromkeys(AGENTS, OBSERVATION))
    for _ in range(steps):
        observations, actions, rewards = (dict.fromkeys(AGENTS, item) for item in (OBSERVATION, 1, 1.0))
        outputs = {agent: {"logp": -0.7} for agent in AGENTS}
        episode.add_env_step(observations, actions, rewards, extra_model_outputs=outputs)


def best_microseconds(operation: Callable[[], Any]) -> float:
    """The fastest of seven rounds of about 30 ms each."""
    calls = max(1, int(0.03 / timeit.timeit(operation, number=1)))
    return min(timeit.repeat(operation, number=calls, repeat=7)) / calls * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=MODULES)
    parser.add_argument("--lengths", type=int, nargs="+", default=[100, 100_000], help="episode lengths, in env steps")
    arguments = parser.parse_args()
    single, multi = map(importlib.import_module, MODULES[arguments.library])
    kinds = {"single": (single.SingleAgentEpisode, play_alone), "multi": (multi.MultiAgentEpisode, play_together)}

    results = {}
    for kind, (new_episode, play) in kinds.items():
        play(new_episode(), 10)
        for length in arguments.lengths:
            episode = new_episode()
            began = time.perf_counter()
            play(episode, length)
            results[f"{kind}_step_{length}"] = (time.perf_counter() - began) / length * 1e6
            middle = slice(length // 2, length // 2 + SLICE_STEPS)
            results[f"{kind}_slice_{length}"] = best_microseconds(partial(episode.slice, middle))
    print(json.dumps({"library": arguments.library} | {name: round(value, 2) for name, value in results.items()}))


if __name__ == "__main__":
    main()
