"""One policy's connectors and algorithm: all that acting needs, and all that is saved as its weights."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.config.compatibility import check_actions
from rltrain.config.schema import Config
from rltrain.episodes.buffer import Batch, BatchSpec
from rltrain.episodes.views import PRESENT, View
from rltrain.errors import UserError, unknown
from rltrain.policy.algorithm import Algorithm, AlgorithmSetup
from rltrain.policy.batches import Batches
from rltrain.policy.hyperparameters import Hyperparameters
from rltrain.policy.modes import Modes
from rltrain.policy.networks import Model, Observations, Sequences
from rltrain.policy.pipeline import Pipeline
from rltrain.spaces import Spaces, action_kind, zeros
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.trees import Tree, tree_map

_MOST_WEIGHTS, _MOST_ROWS = 10**9, 2**22


@contextlib.contextmanager
def _made_on(device: torch.device) -> Iterator[None]:
    """New tensors are on the device, and so are buffers and weights that were made from arrays."""
    numbers = 0

    def move(layer: nn.Module, name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
        nonlocal numbers
        numbers += tensor.numel() if type(tensor) is nn.Parameter else 0
        if numbers > _MOST_WEIGHTS:  # a layer gets its memory before its values, so nothing has been spent yet
            raise UserError(f"The networks are past the limit of {_MOST_WEIGHTS:,} weights. Lower model.hidden, say.")
        if tensor is None or tensor.device.type == device.type:
            return None
        moved = tensor.detach().to(device)
        return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved

    hooks: Any = nn.modules.module
    with (
        device,
        hooks.register_module_buffer_registration_hook(move),
        hooks.register_module_parameter_registration_hook(move),
    ):
        yield


class PolicyModule(nn.Module):
    """One policy with all its weights and statistics: its connectors, its model and its algorithm."""

    def __init__(self, name: str, config: Config, spaces: Spaces, accelerator: Accelerator) -> None:
        super().__init__()
        check_actions(config, action_kind(spaces.action), spaces.action)
        self.name, self.config, self.spaces, self.accelerator = name, config, spaces, accelerator
        self.gamma: float = config.value("algorithm.gamma")
        self.batch_size: int = config.value("algorithm.batch_size")
        if self.gamma is None or self.batch_size is None:
            raise UserError(f"The config of {config.algorithm} needs the fields gamma and batch_size.")
        if self.batch_size > _MOST_ROWS:
            raise UserError(f"algorithm.batch_size={self.batch_size} is out of range: it must be at most {_MOST_ROWS}.")
        with (
            global_generators(derive_seed(config.seed, name, "weights"), accelerator.device),
            _made_on(accelerator.device),
        ):
            self.model: Model = config.model.build()
            factories = [*(part.build for part in config.connector), *self.model.connectors]
            self.pipeline = Pipeline(spaces, factories, self.gamma, normalize=config.normalize, replayed=config.replays)
            self.hyperparameters, self.modes = Hyperparameters(), Modes()
            self.batches = Batches(self.pipeline, self.model, accelerator, self.batch_size)
            self.setup = AlgorithmSetup(
                pipeline=self.pipeline,
                model=self.model,
                batches=self.batches,
                hyperparameters=self.hyperparameters,
                accelerator=accelerator,
                modes=self.modes,
                bf16=config.precision == "bf16",
                seed=derive_seed(config.seed, name, "algorithm"),
            )
            self.algorithm: Algorithm = config.algorithm.build(self.setup)
            for connector in self.pipeline.connectors:
                connector.attach(self.setup)
        self.modes.adopt(self.algorithm)
        with self.modes.unheard():
            self.eval()
        self.state_views = self.batches.state_views
        if (length := self.model.seq_len or 0) > self.batch_size:
            raise UserError(
                f"A sequence of model.max_seq_len={length} steps does not fit in a batch. "
                f"Pass model.max_seq_len={self.batch_size} or less, or algorithm.batch_size={length} or more."
            )

    @classmethod
    def from_values(cls, name: str, values: dict[str, Any], spaces: Spaces, accelerator: Accelerator) -> Self:
        """From another module's `config_values`, as in a worker."""
        return cls(name, typed.from_dict(values), spaces, accelerator)

    @functools.cached_property
    def config_values(self) -> dict[str, Any]:
        """The config as plain values, for saving and for sending."""
        return typed.to_dict(self.config)

    @property
    def views(self) -> list[View]:
        return [*self.pipeline.views.values(), *self.state_views.values(), *self.pipeline.chunk_views]

    @property
    def lookback(self) -> int:
        return self.model.burn_in + max(view.lookback for view in self.views)

    def act(self, obs: Observations, noise: torch.Tensor | None) -> dict[str, Tree]:
        """The algorithm's outputs, and the new state of every memory: also of those that only learning reads."""
        with self.modes.unheard():
            outputs = self.algorithm.act(obs, noise)
        if obs.sequences is not None:
            for encoder in self.setup.encoders:
                if encoder.memory is not None and encoder.name not in obs.sequences.states:
                    encoder(obs)
            outputs |= {f"state.{name}": state for name, state in obs.sequences.states.items()}
        return outputs

    def act_on(self, raw: Mapping[str, Tree], noise: torch.Tensor | None) -> dict[str, Tree]:
        """The same from a batch of each view, before the connectors."""
        return self.act(self.batches.observations(raw), noise)

    def measure(self, batch: Batch) -> dict[str, float]:
        """The algorithm's losses and metrics on a buffer's batch. Weights and random streams stay as they were."""
        state = self.setup.rng.bit_generator.state
        batch = self.algorithm.with_noise(batch)
        self.setup.rng.bit_generator.state = state
        return self.algorithm.step.measure(batch)

    def blank_observations(self) -> Observations:
        """One row of zeros, as the algorithm is given it."""
        device = self.accelerator.device
        values = self.accelerator.tensors(zeros(self.pipeline.observation_space, 1))
        past = {
            name: torch.zeros(1, m.depth, m.state_width, device=device) for name, m in self.batches.memories.items()
        }
        return Observations(values, None, Sequences(1, past) if past else None)

    @functools.cached_property
    def outputs(self) -> dict[str, Tree]:
        """Zero-row arrays with the shape and dtype of each column that acting produces."""
        noise = torch.full((1, self.algorithm.noise_width), 0.5, device=self.accelerator.device)
        with torch.no_grad():
            outputs = self.act(self.blank_observations(), noise)
        return tree_map(lambda leaf: leaf.numpy(force=True)[:0], outputs)

    @functools.cached_property
    def columns(self) -> dict[str, Tree]:
        """The same for each column of this policy's `Episodes`."""
        columns = {"obs": zeros(self.spaces.observation, 0), "rewards": np.zeros(0), **self.outputs}
        for view in self.views:
            if view.column.startswith("infos"):
                columns[view.column] = np.zeros((0, *view.shape), object if view.column == "infos" else np.float32)
        for view in self.pipeline.views.values():
            if view.column not in (*columns, PRESENT):
                raise unknown("column in a connector's view:", view.column, columns)
        return columns

    def batch_spec(self, *, stored_states: bool = True) -> BatchSpec:
        """A dataset has no `stored_states`: its sequences start from a blank memory."""
        dropped = () if stored_states else self.state_views
        return BatchSpec(
            batch_size=self.batch_size // (self.model.seq_len or 1),
            gamma=self.gamma,
            views=self.pipeline.views,
            seq_len=self.model.seq_len,
            burn_in=self.model.burn_in,
            start_views=self.state_views if stored_states else {},
            columns={name: column for name, column in self.columns.items() if name not in dropped},
            seed=derive_seed(self.config.seed, self.name, "buffer"),
        )
