from .mixin import MixinBuffer as MixinBuffer
from .prioritized import PrioritizedBuffer as PrioritizedBuffer
from .reservoir import ReservoirBuffer as ReservoirBuffer
from .rollout import RolloutBuffer as RolloutBuffer
from .uniform import UniformBuffer as UniformBuffer
