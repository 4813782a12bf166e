"""What every export shares: tracing a policy's step, and checking the result against the policy."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch

from rltrain.errors import UserError
from rltrain.policy.module import PolicyModule
from rltrain.serving.graph import NEXT, FlatStep
from rltrain.trees import tree_map

FORMAT_VERSION = 1
"""Of the names and meaning of the inputs and outputs."""
Arrays = dict[str, np.ndarray]


def step_of(module: PolicyModule) -> FlatStep:
    for attributes in map(vars, module.modules()):
        # Tracing takes a NumPy scalar, such as a space's `n`, for a tensor whose value is unknown.
        attributes |= {name: value.item() for name, value in attributes.items() if isinstance(value, np.generic)}
        if "bf16" in attributes:
            attributes["bf16"] = False  # onnxruntime has no bfloat16 products on a CPU
    return FlatStep(module).eval()


def program_of(step: FlatStep) -> torch.export.ExportedProgram:
    tensors = tuple(map(torch.from_numpy, step.blank_inputs(3).values()))  # torch takes a size of 0 or 1 for a constant
    any_batch = (tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),)
    # Only strict tracing follows `len(batch)` without fixing the batch size.
    return torch.export.export(step, tensors, dynamic_shapes=any_batch, strict=True)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Also quiet: the exporter warns of its own deprecated calls, and of torchvision's absence."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except RuntimeError as error:
        raise UserError(
            "torch cannot export this policy. Its connectors and model must be tensor code that neither branches "
            f"on values nor fixes the batch size. torch says:\n{error}"
        ) from error
    finally:
        log.setLevel(level)


def check(step: FlatStep, run: Callable[[Arrays], Arrays], runtime: str) -> None:
    """A few steps of random observations, at batch sizes other than the traced one."""
    space = copy.deepcopy(step.module.spaces.observation)
    space.seed(0)
    for rows in (1, 5):
        inputs = step.blank_inputs(rows)
        for _ in range(3):
            obs = tree_map(lambda *samples: _tame(np.stack(samples)), *(space.sample() for _ in range(rows)))
            inputs |= step.observation_inputs(obs)
            with torch.no_grad():
                tensors = step(*map(torch.from_numpy, inputs.values()))
            expected = {name: tensor.numpy() for name, tensor in zip(step.output_names, tensors, strict=True)}
            for name, result in run(inputs).items():
                if result.shape != expected[name].shape or not np.allclose(result, expected[name], 1e-3, 1e-3):
                    raise UserError(
                        f"{runtime} and the policy disagree on {name}, so no file was written. Check that the "
                        "model and the connectors draw no random numbers, and change no attribute, while they act."
                    )
            inputs |= {name: expected[NEXT + name] for name in step.states}


def _tame(samples: np.ndarray) -> np.ndarray:
    """Bounds such as the largest float stand for none, and a sample from between them would overflow."""
    return np.where(np.abs(samples) > 1e6, 1, samples) if samples.dtype.kind == "f" else samples
