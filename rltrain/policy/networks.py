"""What algorithms build their networks from. They never learn whether the model is an MLP, a CNN or has memory."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from rltrain.trees import Tree, tree_map


@dataclass
class Sequences:
    """How a batch of observations forms sequences, for encoders with memory."""

    length: int
    past: Mapping[str, Tensor]
    """By encoder, the states that left the steps before each sequence, [B, depth, state width]."""
    started: Tensor | None = None
    """[B, length]: false at burn-in positions before the episode's start."""
    burn_in: int = 0
    positions: Tensor | None = None
    """[B, T]: the positions whose outputs are wanted. By default, all after the burn-in."""
    states: dict[str, Tensor] = field(default_factory=dict)
    """By encoder, the state that leaves the last position. Encoders fill it in."""

    def pick(self, values: Tensor, *, skipped: int = 0) -> Tensor:
        """The wanted positions of `values`, [B, length - skipped, width], as flat rows."""
        if self.positions is None:
            return values[:, self.burn_in - skipped :].flatten(0, 1)
        index = (self.positions - skipped).unsqueeze(-1).expand(-1, -1, values.shape[-1])
        return values.gather(1, index).flatten(0, 1)


@dataclass
class Observations:
    """A batch as the connectors left it. Pass it to an encoder, which returns one row for each step."""

    values: Tree
    action_mask: Tensor | None = None
    """[rows, choices], true where an action is legal."""
    sequences: Sequences | None = None


class Memory(nn.Module):
    """A layer with state.

    `forward(x [B, T, F], past [B, depth, state_width], started [B, T] or None)` returns its outputs, [B, T, width],
    and the state that leaves each step, [B, T, state_width]. The state is zeros before an episode's start, so the
    layer must leave zeros wherever `started` is false.
    """

    width: int
    state_width: int
    depth: int = 1
    """How many earlier steps' states a step reads."""


class Model:
    """Makes the layers. Each method returns a new module that has the attribute `width`, the size of its output."""

    seq_len: int | None = None
    """Set by models with memory, with `burn_in`."""
    burn_in: int = 0
    connectors: Sequence[Callable[..., Any]] = ()
    """Factories of connectors that the model needs after the user's."""

    def features(self, space: Space) -> nn.Module:
        """From a batch of observations to vectors."""
        raise NotImplementedError

    def memory(self, width: int) -> Memory | None:
        return None

    def hidden(self, width: int) -> nn.Module:
        """The layers between an encoder and an output layer."""
        raise NotImplementedError


def _width(layers: nn.Module) -> int:
    return cast(int, layers.width)


def _precision(bf16: bool, like: nn.Module) -> contextlib.AbstractContextManager[Any]:
    weight = next(like.parameters(), None) if bf16 else None
    if weight is None:
        return contextlib.nullcontext()
    return torch.autocast(weight.device.type, torch.bfloat16, cache_enabled=False)


class Encoder(nn.Module):
    """From `Observations` to features, [rows, width]."""

    def __init__(self, name: str, model: Model, space: Space, *, bf16: bool = False, memory: bool = True) -> None:
        super().__init__()
        self.name, self.bf16 = name, bf16
        self.features = model.features(space)
        self.memory = model.memory(_width(self.features)) if memory else None
        self.width = _width(self.features if self.memory is None else self.memory)

    def forward(self, obs: Observations) -> Tensor:
        sequences = obs.sequences
        if sequences is None:
            return self._encode(obs.values)
        if self.memory is None:
            return sequences.pick(self._encode(obs.values).unflatten(0, (-1, sequences.length)))

        def features(part: slice) -> Tensor:
            values = tree_map(lambda v: v.unflatten(0, (-1, sequences.length))[:, part].flatten(0, 1), obs.values)
            return self._encode(values).unflatten(0, (len(past), -1))

        past, burn_in = sequences.past[self.name], sequences.burn_in
        if burn_in:
            assert sequences.started is not None
            with torch.no_grad():
                _, states = self.memory(features(slice(burn_in)), past, sequences.started[:, :burn_in])
                past = torch.cat([past, states], dim=1)[:, -self.memory.depth :]
        outputs, states = self.memory(features(slice(burn_in, None)), past, None)
        sequences.states[self.name] = states[:, -1]
        return sequences.pick(outputs, skipped=burn_in)

    def _encode(self, values: Tree) -> Tensor:
        with _precision(self.bf16, self.features):
            return self.features(values).float()


class Head(nn.Module):
    """The model's hidden layers and a linear output, if any. A `gain` makes that output orthogonal, at that scale."""

    def __init__(
        self, model: Model, inputs: int, outputs: int | None, *, gain: float | None = None, bf16: bool = False
    ):
        super().__init__()
        self.bf16 = bf16
        self.hidden = model.hidden(inputs)
        self.width = _width(self.hidden) if outputs is None else outputs
        self.output = nn.Identity() if outputs is None else nn.Linear(_width(self.hidden), outputs)
        if gain is not None and isinstance(self.output, nn.Linear):
            nn.init.orthogonal_(self.output.weight, gain)
            nn.init.zeros_(self.output.bias)

    def forward(self, features: Tensor) -> Tensor:
        # The output layer stays in fp32: bfloat16 could not tell a value of 256 from one of 257.
        with _precision(self.bf16, self.hidden):
            features = self.hidden(features)
        return self.output(features.float())
