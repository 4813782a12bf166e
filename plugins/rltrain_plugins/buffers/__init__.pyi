from .hindsight import HindsightBuffer as HindsightBuffer
from .mixin import MixinBuffer as MixinBuffer
from .prioritized import PrioritizedBuffer as PrioritizedBuffer
from .reservoir import ReservoirBuffer as ReservoirBuffer
from .rollout import RolloutBuffer as RolloutBuffer
from .team import TeamBuffer as TeamBuffer
from .uniform import UniformBuffer as UniformBuffer
