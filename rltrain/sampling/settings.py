"""How a sampler steps its envs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rltrain.protocols import Company


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """How many envs a `Sampler` steps, how it acts in them, and where their episodes end."""

    num_envs: int
    explore: bool = True
    horizon: int | None = None
    soft_horizon: bool = False
    no_done_at_end: bool = False
    info_metrics: Mapping[str, Any] = field(default_factory=dict)
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    stream: int = 0
    """Samplers that feed one buffer need different streams, which keeps their episode ids apart."""
    first_env: int = 0
    """The number of this sampler's first env among all the run's."""
    company: Company = "samplers"
    on_device: bool = False
    """Whether `Episodes` from envs that step on a GPU's tensors may keep their columns there, for a `Learner`."""
