"""The gated Transformer-XL of Parisotto et al. 2020, with the relative attention of Dai et al. 2019."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain import Memory, setting, zero_unless
from rltrain_plugins.models.memory import MemoryConfig, MemoryModel

_UNSEEN = -1e30  # finite, so that a position before the episode's start, which sees nothing, is not NaN


@dataclass(kw_only=True)
class GTrXLConfig(MemoryConfig):
    units: int = setting(1, "Stacked units of attention and an MLP", at_least=1, at_most=256)
    heads: int = setting(1, "Attention heads in a unit", at_least=1, at_most=256)
    head_size: int = setting(32, "Of a head's queries, keys and values", at_least=1, at_most=4096)
    mlp_width: int = setting(32, "Of the MLP in a unit", at_least=1, at_most=32_768)
    gate_bias: float = setting(2.0, "How strongly the gates favour the skip path at first")
    memory_len: int = setting(
        50, "Earlier steps that a step attends to, in acting and in training", at_least=1, at_most=10_000
    )


def sinusoids(distances: Tensor, width: int) -> Tensor:
    """[N] -> [N, width]; Vaswani et al. 2017, section 3.5."""
    angles = distances.unsqueeze(1) * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]


def banded(scores: Tensor) -> Tensor:
    """[..., T, M + 1] -> [..., T, M + T]: row t moves t places to the right, and is unseen outside its band."""
    steps, band = scores.shape[-2:]
    # Read back in rows that are one shorter, each row starts one place later than the row before.
    flat = functional.pad(scores, (0, steps), value=_UNSEEN).flatten(-2)
    return flat[..., :-steps].unflatten(-1, (steps, band + steps - 1))


def _normalized(x: Tensor) -> Tensor:
    """Layer norm. A linear map always follows, which makes a gain and a bias redundant."""
    return functional.layer_norm(x, x.shape[-1:])


class RelativeAttention(nn.Module):
    """Step t attends to steps t - M to t, with the score (q + u) . key + (q + v) . position(distance)."""

    distances: Tensor

    def __init__(self, config: GTrXLConfig) -> None:
        super().__init__()
        self.heads, self.head_size = config.heads, config.head_size
        inner = config.heads * config.head_size
        self.query, self.key, self.value, self.position = (nn.Linear(config.width, inner, bias=False) for _ in range(4))
        self.content_bias = nn.Parameter(torch.zeros(config.heads, config.head_size))
        self.position_bias = nn.Parameter(torch.zeros(config.heads, config.head_size))
        self.output = nn.Linear(inner, config.width)
        distances = sinusoids(torch.arange(config.memory_len, -1, -1), config.width)
        self.register_buffer("distances", distances, persistent=False)

    def forward(self, window: Tensor, present: Tensor) -> Tensor:
        """M earlier inputs and T new ones, [B, M + T, width], and which of them exist, [B, M + T] -> [B, T, width].

        The key map is applied to the queries and the value map to the weighted sum. That is the same product in
        another order, and it spares acting from mapping all M earlier inputs again at every step.
        """
        by_head = (self.heads, self.head_size)
        queries = self.query(window[:, len(self.distances) - 1 :]).unflatten(2, by_head)
        positions = self.position(self.distances).unflatten(1, by_head)
        by_distance = torch.einsum("bthd,mhd->bhtm", queries + self.position_bias, positions)
        probes = torch.einsum("bthd,hdw->bhtw", queries + self.content_bias, self.key.weight.unflatten(0, by_head))
        scores = torch.einsum("bhtw,bsw->bhts", probes, window) + banded(by_distance)
        weights = torch.where(present[:, None, None], scores * self.head_size**-0.5, _UNSEEN).softmax(-1)
        mixed = torch.einsum("bhts,bsw->bhtw", weights, window)
        return self.output(torch.einsum("bhtw,hdw->bthd", mixed, self.value.weight.unflatten(0, by_head)).flatten(2))


class Gate(nn.Module):
    """A GRU step in place of `skip + update`; Parisotto et al., section 3.2."""

    def __init__(self, width: int, bias: float) -> None:
        super().__init__()
        self.from_update = nn.Linear(width, 3 * width, bias=False)
        self.from_skip = nn.Linear(width, 2 * width, bias=False)
        self.from_reset_skip = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.full((width,), bias))

    def forward(self, skip: Tensor, update: Tensor) -> Tensor:
        reset_y, take_y, candidate_y = self.from_update(update).chunk(3, dim=-1)
        reset_x, take_x = self.from_skip(skip).chunk(2, dim=-1)
        candidate = (candidate_y + self.from_reset_skip((reset_y + reset_x).sigmoid() * skip)).tanh()
        return skip + (take_y + take_x - self.bias).sigmoid() * (candidate - skip)


class Unit(nn.Module):
    def __init__(self, config: GTrXLConfig) -> None:
        super().__init__()
        width = config.width
        self.attention = RelativeAttention(config)
        self.mlp = nn.Sequential(nn.Linear(width, config.mlp_width), nn.ReLU(), nn.Linear(config.mlp_width, width))
        self.attention_gate, self.mlp_gate = Gate(width, config.gate_bias), Gate(width, config.gate_bias)

    def forward(self, x: Tensor, earlier: Tensor, present: Tensor) -> Tensor:
        window = torch.cat([_normalized(earlier), _normalized(x)], dim=1)
        x = self.attention_gate(x, self.attention(window, present).relu())
        return self.mlp_gate(x, self.mlp(_normalized(x)).relu())


class GTrXLLayer(Memory):
    """A step's state is its own input to each unit, then a 1, which tells it from the zeros before the episode."""

    def __init__(self, inputs: int, config: GTrXLConfig) -> None:
        super().__init__()
        self.width, self.state_width, self.depth = config.width, config.units * config.width + 1, config.memory_len
        self.embedding = nn.Linear(inputs, config.width)
        self.units = nn.ModuleList(Unit(config) for _ in range(config.units))

    def forward(self, x: Tensor, past: Tensor, started: Tensor | None) -> tuple[Tensor, Tensor]:
        *memories, marks = past.split([self.width] * len(self.units) + [1], dim=2)
        new_marks = x.new_ones(*x.shape[:2], 1) if started is None else started.unsqueeze(2).to(x.dtype)
        present = torch.cat([marks, new_marks], dim=1).squeeze(2) > 0
        x, inputs = self.embedding(x), []
        for unit, earlier in zip(self.units, memories, strict=True):
            inputs.append(x)
            x = unit(x, earlier, present)
        states = torch.cat([*inputs, new_marks], dim=2)
        return x, states if started is None else zero_unless(started, states)


class GTrXL(MemoryModel):
    def memory(self, width: int) -> Memory:
        return GTrXLLayer(width, self.config)
