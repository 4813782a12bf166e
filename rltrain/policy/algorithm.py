"""What an algorithm is, and what it is given to build itself from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.accelerate import Accelerator, FusedStep, Phase
from rltrain.episodes.buffer import Batch, Buffer
from rltrain.episodes.columnar import Episodes, takes_tensors
from rltrain.policy.batches import Batches
from rltrain.policy.hyperparameters import Hyperparameters
from rltrain.policy.modes import Modes
from rltrain.policy.networks import Encoder, Head, Model, Observations
from rltrain.policy.pipeline import Pipeline
from rltrain.spaces import without_central
from rltrain.support.means import Means
from rltrain.trees import Tree


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the rows that are not padding. [B], [B] -> []."""
    assert values.shape == mask.shape  # [B, 1] against [B] would broadcast to [B, B]
    return (values * mask).sum() / mask.sum()


class Algorithm(nn.Module):
    """Networks, a loss and a schedule. Its config has `gamma` and `batch_size`, which other parts share.

    Three methods of `Observations` are optional. Loaded policies offer them, and `init_from` teaches through them:
    `action_distribution`, which `act` samples from; `state_values`, [rows]; and `action_values`, [rows, choices], for
    an algorithm whose greedy action is the one of the highest value.
    """

    learns = True
    """False for a fixed behaviour, such as random play. It is then never trained, and always gets noise."""
    step: FusedStep
    noise_width: int
    """How many uniform numbers `act` needs for each row."""
    noise_hold: Tensor | None = None
    """The most steps for which a row keeps its noise, which makes exploration persistent. See `setup.noise_hold`."""
    noise_color: float = 0.0
    """Makes the noise smooth in time, in place of holding it: its power goes as 1 / frequency ** noise_color."""
    updates_per_step: float = 1.0
    """Roughly, for each step sampled. `compile=auto` estimates the length of the run from it."""
    rows_per_step: int = 1
    """How many rows the networks get for each step of a batch. The automatic speed settings follow from it."""

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Tree]:
        """`actions`, and any other columns to store with the step. Without noise, the greedy actions."""
        raise NotImplementedError

    @takes_tensors
    def process(self, episodes: Episodes) -> None:
        """Add columns to whole chunks before they are stored."""

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        """The batches to learn from in this iteration. Each is learned from before the next is drawn."""
        raise NotImplementedError

    def with_noise(self, batch: Batch) -> Batch:
        """The batch, plus whatever `setup.noise` the losses need."""
        return batch

    def diagnose(self, metrics: Mapping[str, float]) -> list[str]:
        """For a run that has not learned: what its last metrics show to be wrong, each with the override to try."""
        return []

    def update(self, batch: Batch) -> Tensor | None:
        """Learn from a batch, and return its rows' new priorities if there are any."""
        return self.step(self.with_noise(batch))


class AlgorithmSetup:
    """What an algorithm builds itself from: the spaces, networks of the selected model, and the compiled step."""

    def __init__(
        self,
        *,
        pipeline: Pipeline,
        model: Model,
        batches: Batches,
        hyperparameters: Hyperparameters,
        accelerator: Accelerator,
        modes: Modes,
        bf16: bool,
        seed: int,
    ) -> None:
        self._model, self._batches, self._accelerator = model, batches, accelerator
        self._modes, self._bf16, self._scaler = modes, bf16, pipeline.scaler
        self.observation_space = pipeline.observation_space
        self.action_space = pipeline.action_map.policy_space
        """The policy's actions: choices count from 0, and bounded dimensions span [-1, 1]."""
        self.seq_len = model.seq_len
        """With memory, a loss's rows are sequences of this length, end to end."""
        self.hyperparameter = hyperparameters.add
        self.rng = np.random.default_rng(seed)
        self.share = (0, 1)
        """This learner's number, and how many learners share each batch."""
        self.metrics = Means()
        """For values that are logged from outside the loss."""
        self.counters: dict[str, int] = {}
        """For the schedule's own counts. They are saved in checkpoints."""
        self.encoders: list[Encoder] = []
        self.steps: list[FusedStep] = []

    def encoder(self, name: str, *, central: bool = False, memory: bool = True) -> Encoder:
        """A new encoder, whose memory is stored under this name. Only a `central` one sees a game's whole state."""
        if any(encoder.name == name for encoder in self.encoders):
            raise ValueError(f"There are two encoders named '{name}'. Rename one.")
        space = self.observation_space if central else without_central(self.observation_space)
        self.encoders.append(Encoder(name, self._model, space, bf16=self._bf16, memory=memory))
        if (layer := self.encoders[-1].memory) is not None:
            self._batches.add_memory(name, layer)
        return self.encoders[-1]

    def head(self, inputs: int, outputs: int | None, *, gain: float | None = None) -> Head:
        """Without `outputs`, the hidden layers alone."""
        return Head(self._model, inputs, outputs, gain=gain, bf16=self._bf16)

    def network(self, name: str, outputs: int, *, gain: float | None = None) -> nn.Sequential:
        """An encoder with a head: from `Observations` to [rows, outputs]."""
        encoder = self.encoder(name)
        return nn.Sequential(encoder, self.head(encoder.width, outputs, gain=gain))

    def bound_returns(self) -> float | None:
        """Scale rewards to keep values within the size that this returns. `None` if the user sets their units."""
        if self._scaler is None:
            return None
        self._scaler.bootstraps = True
        return self._scaler.limit

    def noise(self, batch: Batch, *shape: int) -> Tensor:
        """Standard normal noise for a loss, [rows, *shape]. Put it in the batch: a compiled step draws nothing."""
        rank, learners = self.share  # all draw the whole batch's noise, so their generators stay alike
        size = (learners, *batch["rewards"].shape, *shape)
        return torch.from_numpy(self.rng.standard_normal(size, dtype=np.float32)[rank])

    def noise_hold(self, longest: int, steps: int) -> Tensor | None:
        """For `Algorithm.noise_hold`. It falls from `longest` to 1, a new draw at every step, over `steps`."""
        return self.hyperparameter("noise_hold", longest, "linear", final=1, steps=steps) if longest > 1 else None

    def fuse(self, *phases: Phase) -> FusedStep:
        """One compiled update. Its losses get flat rows, with `obs` and `next_obs` as `Observations` and a `mask`."""
        return self._add_step(phases, prepare=self._batches.prepare, finish_priority=self._batches.priority)

    def fuse_on_rows(self, batch_size: int, *phases: Phase) -> Callable[[Episodes, np.ndarray], None]:
        """Updates on given rows of fresh chunks, with no buffer. A batch has only `obs`, filled up with repeats."""
        step = self._add_step(phases, prepare=lambda raw: {"obs": self._batches.observations(raw)})

        def learn(episodes: Episodes, rows: np.ndarray) -> None:
            for raw in self._batches.at(episodes, np.resize(rows, (-(-len(rows) // batch_size), batch_size))):
                step(raw)

        return learn

    def _add_step(self, phases: Sequence[Phase], **hooks: Any) -> FusedStep:
        modes = self._modes
        self.steps.append(FusedStep(phases, self._accelerator, training=modes.learning, before=modes.rest, **hooks))
        return self.steps[-1]

    def on_rows(
        self, function: Callable[[Observations], Tensor], *, last_only: bool = False
    ) -> Callable[[Episodes], np.ndarray]:
        """Compile `function`. The call gives a column with its result at each chunk's observations, or its last."""
        return self._batches.on_rows(function, last_only)

    def revisit(self, function: Callable[[Observations, Tree], Tensor]) -> Callable[[Episodes], np.ndarray]:
        """As `on_rows`, for steps that older weights took. `function` also gets the actions: zeros at a chunk's end.

        Each memory that it reads is run again from the chunks' starts, and the new states replace the stored ones.
        """
        return self._batches.revisit(function)

    def state_dict(self) -> dict[str, Any]:
        steps = [step.state_dict() for step in self.steps]
        return {
            "rng": self.rng.bit_generator.state,
            "steps": steps,
            "metrics": self.metrics.totals,
            "counters": self.counters,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.metrics.totals, self.counters = state["metrics"], state["counters"]
        for step, saved in zip(self.steps, state["steps"], strict=True):
            step.load_state_dict(saved)
