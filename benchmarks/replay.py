"""Replay at a million rows, in µs per operation: `python benchmarks/replay.py rltrain|cpprb`.

Each library runs under an interpreter that has it installed.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

CAPACITY, BATCH, OBSERVATION, ACTION = 1_000_000, 256, 17, 6
ENVS, FRAGMENT, EPISODE = 8, 128, 1024
FILLING_FRAGMENTS = 2 * CAPACITY // (ENVS * FRAGMENT)  # twice round, so that every add also evicts
RANDOM = np.random.default_rng(0)
PRIORITIES = RANDOM.random(BATCH, np.float32)

Operation = Callable[[], Any]


def floats(*shape: int) -> np.ndarray:
    return RANDOM.random(shape, np.float32)


def microseconds(operation: Operation, calls: int = 500, repeats: int = 9) -> float:
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            operation()
        timings.append((time.perf_counter() - start) / calls)
    return round(statistics.median(timings) * 1e6, 1)


def rltrain_operations(prioritized: bool) -> tuple[Operation, Operation, Operation]:
    """Adding a fragment, adding one step, and sampling (with an update, if prioritized)."""
    from rltrain import Episodes
    from rltrain_plugins.buffers import PrioritizedBuffer, UniformBuffer

    buffer = (PrioritizedBuffer if prioritized else UniformBuffer)(capacity=CAPACITY, batch_size=BATCH)

    def adder(envs: int, steps: int, first_id: int) -> Operation:
        rows = envs * (steps + 1)
        columns = {"obs": floats(rows, OBSERVATION), "actions": floats(rows, ACTION), "rewards": floats(rows)}
        fragments = itertools.cycle(
            [
                Episodes(
                    columns=columns,
                    offsets=np.arange(envs + 1) * (steps + 1),
                    lookback=np.zeros(envs, np.int64),
                    ids=first_id + np.arange(envs),
                    t_started=np.full(envs, t),
                    terminated=np.zeros(envs, bool),
                    truncated=np.full(envs, t + steps == EPISODE),
                )
                for t in range(0, EPISODE, steps)
            ]
        )
        return lambda: buffer.add(next(fragments))

    def sample_and_update() -> None:
        buffer.update_priorities(index=buffer.sample()["index"], priority=PRIORITIES)

    return adder(ENVS, FRAGMENT, 0), adder(1, 1, ENVS), sample_and_update if prioritized else buffer.sample


def cpprb_operations(prioritized: bool) -> tuple[Operation, Operation, Operation]:
    import cpprb

    shapes = {"obs": OBSERVATION, "act": ACTION, "rew": 1, "next_obs": OBSERVATION, "done": 1}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(CAPACITY, {name: {"shape": shape} for name, shape in shapes.items()})

    def adder(steps: int) -> Operation:
        columns = {name: floats(steps, shape) for name, shape in shapes.items()}
        return lambda: buffer.add(**columns)

    def sample_and_update() -> None:
        buffer.update_priorities(buffer.sample(BATCH)["indexes"], PRIORITIES)

    return adder(ENVS * FRAGMENT), adder(1), sample_and_update if prioritized else lambda: buffer.sample(BATCH)


def main() -> None:
    libraries = {"rltrain": rltrain_operations, "cpprb": cpprb_operations}
    if len(sys.argv) != 2 or sys.argv[1] not in libraries:
        sys.exit(__doc__)
    result: dict[str, Any] = {"library": sys.argv[1]}
    for kind, sample_name in (("uniform", "sample"), ("prioritized", "sample_and_update")):
        add_fragment, add_step, sample = libraries[sys.argv[1]](kind == "prioritized")
        for _ in range(FILLING_FRAGMENTS):
            add_fragment()
        for name, operation in ((sample_name, sample), ("add_fragment", add_fragment), ("add_step", add_step)):
            result[f"{kind}_{name}"] = microseconds(operation)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
