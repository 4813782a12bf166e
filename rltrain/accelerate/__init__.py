"""Makes plain tensor code fast. Every use of a non-public torch API lives in this package."""

from rltrain.accelerate.accelerator import Accelerator, Compiled
from rltrain.accelerate.batching import Batched
from rltrain.accelerate.loops import scan
from rltrain.accelerate.optimizer import Adam, AdamW, Optimizer, Target
from rltrain.accelerate.step import FusedStep, Loss, Phase

__all__ = [
    "Accelerator",
    "Adam",
    "AdamW",
    "Batched",
    "Compiled",
    "FusedStep",
    "Loss",
    "Optimizer",
    "Phase",
    "Target",
    "scan",
]
