"""Every part owns a generator derived from the run's seed and the part's name."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch


def derive_seed(seed: int, *names: object) -> int:
    """A seed of its own for each use of the run's seed, such as `derive_seed(seed, 'buffer')`."""
    return int(np.random.SeedSequence(seed, spawn_key=tuple(repr(names).encode())).generate_state(1)[0])


def torch_state(device: torch.device | None = None) -> list[torch.Tensor]:
    """torch's global generator on the CPU, and that of the device if it is a GPU in use."""
    on_gpu = device is not None and device.type == "cuda" and torch.cuda.is_initialized()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device and on_gpu else [])]


def set_torch_state(state: Sequence[torch.Tensor], device: torch.device | None = None) -> None:
    torch.set_rng_state(state[0])
    for on_gpu in state[1:] if device and device.type == "cuda" else ():
        torch.cuda.set_rng_state(on_gpu, device or 0)


def global_state(device: torch.device | None = None) -> tuple[Any, ...]:
    """The global generators of Python, NumPy and torch."""
    return random.getstate(), np.random.get_state(), *torch_state(device)


def set_global_state(state: tuple[Any, ...], device: torch.device | None = None) -> None:
    """Put the global generators back to what `global_state` returned."""
    random.setstate(state[0])
    np.random.set_state(state[1])
    set_torch_state(state[2:], device)


@contextlib.contextmanager
def global_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a block, and put them back after it. Users' envs and layers draw from them."""
    before = global_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        with repeatable_gpu(seed, device):
            yield
    finally:
        set_global_state(before)


@contextlib.contextmanager
def repeatable_gpu(seed: int, device: torch.device | None) -> Iterator[None]:
    """If the device is a GPU, seed its generator for a block, and keep cuDNN to kernels that repeat their results."""
    if device is None or device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    with torch.random.fork_rng(devices=[device]):
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = before
