"""What the replay buffers share. They differ only in which steps they draw."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import psutil
import torch

from rltrain import Batch, BatchSpec, Episodes, Problem, StampedRows, UserError, check_ranges, setting
from rltrain.trees import Tree

from .batches import BatchMaker, reach
from .contents import chains
from .memory import check_fits, storage_directory
from .ring import BYTES_PER_ROW, Ring
from .rows import Rows

if TYPE_CHECKING:
    from rltrain import SingleAgentEpisode


@dataclass(kw_only=True)
class ReplayBufferConfig:
    capacity: int = setting(1_000_000, "Steps that can be sampled, summed over all envs.", at_least=1)
    n_step: int = setting(1, "Rewards summed before the target bootstraps.", at_least=1, at_most=10_000)
    storage: str = setting("memory", "With disk, rows live in a memory-mapped file.", choices=("memory", "disk"))
    directory: str | None = setting(
        None, "Where storage=disk puts its file. By default, the temporary directory.", path=True
    )

    def suggest(self, problem: Problem) -> dict[str, Any]:
        crowded = problem.data and problem.data.bytes > psutil.virtual_memory().available / 2
        return {"buffer.storage": "disk"} if crowded else {}


class ReplayBuffer(ABC):
    """A ring of linked rows. Its keywords are the fields of its `config_class`, and those of `BatchSpec`."""

    config_class: type[ReplayBufferConfig] = ReplayBufferConfig
    prioritized = False
    """Whether `update_priorities` does anything."""
    _choose_kept: Callable[[int], np.ndarray] | None = None

    def __init__(self, *, batch_size: int, **settings: Any) -> None:
        own = {name: settings.pop(name) for name in vars(self.config_class()) if name in settings}
        self.config: Any = self.config_class(**own)
        self.spec = BatchSpec(batch_size=batch_size, **settings)
        for values in (self.config, self.spec):
            check_ranges(values, "")
        if self.spec.seq_len is None and (self.spec.burn_in or self.spec.start_views):
            raise UserError("burn_in and start_views apply to sequences. Set seq_len to 1 or more, or leave them out.")
        self.capacity, self.batch_size, self.n_step = map(int, (self.config.capacity, batch_size, self.config.n_step))
        self.capacity = max(self.capacity, self.spec.least_capacity)
        self._directory = storage_directory(self.config.storage, self.config.directory)
        self._random = np.random.default_rng(self.spec.seed)
        self._equal_weights = np.ones(batch_size, np.float32)
        self._ring = self._empty_ring()
        self._maker: BatchMaker | None = None  # the first steps settle the columns
        self._closed = False
        if self.spec.columns is not None:
            self._empty_rows(self.spec.columns)

    @classmethod
    def from_config(cls, config: ReplayBufferConfig, spec: BatchSpec) -> Self:
        if (length := spec.seq_len or 0) > max(config.capacity, spec.least_capacity):
            raise UserError(
                f"A sequence of model.max_seq_len={length} steps does not fit in the buffer. "
                f"Pass model.max_seq_len={config.capacity} or less, or buffer.capacity={length} or more."
            )
        return cls(**vars(config), **vars(spec))

    def __len__(self) -> int:
        return min(self._ring.added, self.capacity)

    def add(self, episodes: Episodes | SingleAgentEpisode) -> None:
        """Store the steps. A chunk that starts where a stored chunk of its episode ends is joined to it."""
        if self._closed:
            raise UserError("This buffer has been closed.")
        if not isinstance(episodes, Episodes):
            episodes = Episodes.from_episodes([episodes])
        has_steps = episodes.steps > 0  # without any, the columns need not have their shapes
        if self._maker is None and not has_steps:
            return
        maker = self._maker or BatchMaker(self._empty_rows(episodes.columns), self.spec, self.n_step)
        ring, rows = self._ring, maker.rows
        sources = rows.checked(episodes) if has_steps else []
        rows.reserve(ring.reserve(episodes.offsets.item(-1)), ring.used)
        rows.write(sources, ring.append(episodes, rows.data, self._choose_kept))
        self._maker = maker

    def sample(self) -> Batch:
        """One batch, as new CPU tensors. docs/buffers.md lists its entries."""
        if self._maker is None:
            raise UserError(f"Cannot sample from {'a closed' if self._closed else 'an empty'} buffer.")
        return self._sample()

    def __iter__(self) -> Iterator[Batch]:
        """A pass: as many batches as it takes to draw `len(self)` steps."""
        for _ in range(0, len(self), self.batch_size):
            yield self.sample()

    def update_priorities(self, *, index: Any, priority: Any) -> None:  # noqa: B027
        """Does nothing, unless the buffer is `prioritized`."""

    def close(self) -> None:
        """Drop all steps, which frees their memory or their file."""
        self._ring, self._maker, self._closed = self._empty_ring(), None, True

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything."""
        state = self.checkpoint_state()
        if "rows" in state:
            slots = np.flatnonzero(state["rows"].stamps >= 0)
            state["rows"] = [{"slots": slots, "data": state["rows"].data[slots]}]
        return state

    def checkpoint_state(self) -> dict[str, Any]:
        """The same without copying the rows, so that a checkpoint costs only what is new."""
        state: dict[str, Any] = {
            "kind": type(self).__name__,
            "random": self._random.bit_generator.state,
            "ring": self._ring.state_dict(),
        }
        if self._maker is not None:
            rows = self._maker.rows
            state |= {"columns": rows.columns(), "width": rows.width}
            state["rows"] = StampedRows(rows.data, self._ring.stamps(), self._ring.added)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != type(self).__name__:
            raise UserError(f"A {type(self).__name__} cannot load the state of a {state['kind']}.")
        ring, maker = self._empty_ring(), None
        ring.load_state_dict(state["ring"])
        if "rows" in state:
            maker = BatchMaker(self._empty_rows(state["columns"]), self.spec, self.n_step)
            if maker.rows.width != state["width"]:
                raise UserError("The saved buffer stores columns that this one does not. Load it with the same views.")
            maker.rows.reserve(len(ring.links), 0)
            for part in state["rows"]:
                maker.rows.data[part["slots"]] = part["data"]
        self._random.bit_generator.state = state["random"]
        self._ring, self._maker, self._closed = ring, maker, False

    def contents(self) -> Episodes:
        """All steps, for other buffers to `refill` with. The column `order` ranks them from the oldest.

        It is -1 at a step that cannot be sampled, and is kept only because another reads it.
        """
        if self._maker is None:
            return Episodes.from_episodes([])
        episodes, slots = chains(self._ring, self._maker.rows)
        held = np.isin(slots, self._held_slots())
        episodes.columns["order"] = np.where(held, np.arange(len(slots)), -1)
        self._describe(episodes.columns, np.where(held, self._ring.step_ids[slots], -1))
        return episodes

    def refill(self, episodes: Episodes) -> None:
        """Fill an empty buffer with a part of others' `contents`."""
        columns = {name: column for name, column in episodes.columns.items() if name != "order"}
        ReplayBuffer.add(self, dataclasses.replace(episodes, columns=columns))

    def _held_slots(self) -> np.ndarray:
        return self._ring.slots(np.arange(self._ring.oldest, self._ring.added))

    def _describe(self, columns: dict[str, Tree], ids: np.ndarray) -> None:  # noqa: B027
        """Add to `contents` what else it knows of the steps with these ids."""

    @abstractmethod
    def _sample(self) -> Batch:
        """Draw from a buffer that has steps."""

    def _empty_ring(self) -> Ring:
        behind, ahead = reach(self.spec, self.n_step)
        return Ring(recent=self.capacity, kept=0, behind=behind, ahead=ahead)

    def _empty_rows(self, columns: Mapping[str, Tree]) -> Rows:
        viewed = {view.column for view in (*self.spec.views.values(), *self.spec.start_views.values())}
        rows = Rows(columns, viewed, self._directory)
        row_bytes = rows.width + (BYTES_PER_ROW if self._directory is None else 0)
        check_fits(self.capacity, self._ring.usual_rows * row_bytes, self._directory)
        return rows

    def _draw_uniformly(self, count: int) -> np.ndarray:
        """Ids of the newest `len(self)` steps, with replacement. `Generator.integers` alone takes longer than this."""
        ids = (self._random.random(count) * len(self)).astype(np.int64)
        ids += self._ring.added - len(self)
        return ids

    def _read(self, column: str, slots: np.ndarray, key: str | None = None) -> np.ndarray:
        """What the rows at these slots hold: a step, and the observation that it led to."""
        assert self._maker is not None
        field = self._maker.rows.fields[column]
        return self._maker.rows.read(field if key is None else field[key], slots)

    def _batch(self, ids: np.ndarray, weights: np.ndarray | None = None) -> Batch:
        return self._gather(self._ring.recent, ids, ids, weights)

    def _gather(self, table: np.ndarray, picks: np.ndarray, ids: np.ndarray, weights: np.ndarray | None) -> Batch:
        if self._maker is None:
            raise UserError("This buffer has been closed.")
        batch = self._maker.make(self._ring.links, table, picks)
        batch["weights"] = torch.from_numpy(self._equal_weights[: len(ids)].copy() if weights is None else weights)
        batch["index"] = torch.from_numpy(ids)
        return batch
