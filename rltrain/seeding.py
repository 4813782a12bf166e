"""Every part owns a generator derived from the run's seed and the part's name."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(seed: int, *names: object) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=tuple(repr(names).encode())).generate_state(1)[0])


@contextlib.contextmanager
def global_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a block, and put them back after it. Users' envs and layers draw from them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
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
            random.setstate(python_state)
            np.random.set_state(numpy_state)
