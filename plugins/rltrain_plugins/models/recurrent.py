"""LSTM and GRU. Whatever can be done for all steps at once is outside the time loop."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rltrain import Memory, scan, zero_unless
from rltrain_plugins.models.memory import MemoryConfig, MemoryModel


@dataclass(kw_only=True)
class RecurrentConfig(MemoryConfig):
    pass


class Recurrent(Memory):
    """A gated cell. Its only bias is in the input's share of the gates, so a zero share keeps a zero state at zero."""

    gates: int
    state_parts: int
    """The state is this many vectors, and the first is the output."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width, self.state_width = width, self.state_parts * width
        self.from_input = nn.Linear(inputs, self.gates * width)
        nn.init.zeros_(self.from_input.bias)
        blocks = [nn.init.orthogonal_(torch.empty(width, width)) for _ in range(self.gates)]
        self.from_output = nn.Parameter(torch.cat(blocks, dim=1))

    def step(self, from_input: Tensor, from_output: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The next state, from the two shares of the gates, each [B, gates * width]."""
        raise NotImplementedError

    def forward(self, x: Tensor, past: Tensor, started: Tensor | None) -> tuple[Tensor, Tensor]:
        from_inputs = self.from_input(x)
        if started is not None:
            from_inputs = zero_unless(started, from_inputs)
        state = past[:, -1].chunk(self.state_parts, dim=1)
        parts = scan(self._advance, from_inputs, state, [self.from_output])
        return parts[0], torch.cat(parts, dim=2)

    def _advance(self, from_input: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        *state, from_output = tensors
        return self.step(from_input, state[0] @ from_output, *state)


class LSTMLayer(Recurrent):
    """Hochreiter and Schmidhuber 1997, with the forget gate of Gers et al. 2000, which starts mostly open."""

    gates, state_parts = 4, 2

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width)
        nn.init.ones_(self.from_input.bias[width : 2 * width])

    def step(self, from_input: Tensor, from_output: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        write, keep, candidate, read = (from_input + from_output).chunk(4, dim=1)
        cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * cell.tanh(), cell


class GRULayer(Recurrent):
    """Cho et al. 2014, with the reset gate applied after the product, so that a step needs only one."""

    gates, state_parts = 3, 1

    def step(self, from_input: Tensor, from_output: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        reset_x, keep_x, candidate_x = from_input.chunk(3, dim=1)
        reset_h, keep_h, candidate_h = from_output.chunk(3, dim=1)
        candidate = (candidate_x + (reset_x + reset_h).sigmoid() * candidate_h).tanh()
        return (candidate + (keep_x + keep_h).sigmoid() * (state[0] - candidate),)


class LSTM(MemoryModel):
    def memory(self, width: int) -> Memory:
        return LSTMLayer(width, self.config.width)


class GRU(MemoryModel):
    def memory(self, width: int) -> Memory:
        return GRULayer(width, self.config.width)
