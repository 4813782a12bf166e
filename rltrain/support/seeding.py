"""Every part owns a generator derived from the run's seed and the part's name."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def derive_seed(seed: int, *names: object) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=tuple(repr(names).encode())).generate_state(1)[0])


def global_state() -> tuple[Any, ...]:
    """The global generators of Python, NumPy and torch on the CPU."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_global_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextlib.contextmanager
def global_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a block, and put them back after it. Users' envs and layers draw from them."""
    before = global_state()
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            set_global_state(before)
