"""Connectors shape what a policy sees and learns from. One pipeline serves acting, learning, evaluation and export."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Dict, Space
from torch import Tensor, nn

from rltrain.distributions import mask_width
from rltrain.episodes.columnar import Episodes
from rltrain.episodes.views import PRESENT, View
from rltrain.errors import UserError
from rltrain.policy.actions import ActionMap
from rltrain.spaces import Spaces, split_mask, zeros
from rltrain.trees import Tree, leaves, tree_map

Shifts = tuple[int, ...]
_NOW = (0,)


@dataclass(frozen=True)
class ConnectorSetup:
    observation_space: Space
    """What the connectors before this one give."""
    action_space: Space
    """The policy's actions: choices count from 0, and bounded dimensions span [-1, 1]."""
    gamma: float


class Connector(nn.Module):
    """Override what you need. State kept in buffers (`register_buffer`) is saved with the policy."""

    views: Mapping[str, View] = {"obs": View("obs")}
    """The arguments of `forward`. A view of `obs` shows what the connectors before this one give."""
    chunk_views: Sequence[View] = ()
    """What `process` reads with `episodes.view`, so that chunks bring the lookback and the infos for it."""

    def __init__(self, config: Any, setup: ConnectorSetup) -> None:
        super().__init__()
        self.config = config
        self.observation_space = setup.observation_space

    def forward(self, **views: Tree) -> Tree:
        """The new observations, from a batch of each view. Set `observation_space` if it changes."""
        return views["obs"]

    def observe(self, **views: Tree) -> None:
        """Update statistics, in place, from the views at fresh steps. It runs after those steps were learned from."""

    def process(self, episodes: Episodes) -> None:
        """Add columns to whole chunks before they are stored, such as `episodes.learning_rewards`."""

    def adjust_batch(self, batch: dict[str, Any]) -> None:
        """Replace entries of a training batch, as tensor code."""

    def to_env(self, actions: Tree) -> Tree:
        """Map the policy's actions on their way to the env, before scaling and clipping. Last connector first."""
        return actions


def _overrides(connector: Connector, method: str) -> bool:
    return getattr(type(connector), method) is not getattr(Connector, method)


class Pipeline(nn.Module):
    """Connectors in order. It works out which raw steps the last connector's output depends on, as `views`."""

    def __init__(self, spaces: Spaces, factories: Sequence[Any], gamma: float) -> None:
        super().__init__()
        self.action_map = ActionMap(spaces.action)
        self.observation_space = _without_mask(spaces)
        self.connectors: list[Connector] = []
        for factory in factories:
            self.connectors.append(factory(ConnectorSetup(self.observation_space, self.action_map.policy_space, gamma)))
            self.observation_space = self.connectors[-1].observation_space
        self.parts = nn.ModuleList(self.connectors)
        self._processors = [connector for connector in self.connectors if _overrides(connector, "process")]
        self._stages = [c for c in self.connectors if _overrides(c, "forward") or _overrides(c, "observe")]
        self._chain = _Chain(self._stages)
        self.views = self._chain.views
        observers = [i for i, stage in enumerate(self._stages) if _overrides(stage, "observe")]
        self._observer_chains = [_Chain(self._stages[: i + 1]) for i in observers]
        self.chunk_views = [view for connector in self.connectors for view in connector.chunk_views]
        self.chunk_views += [view for chain in self._observer_chains for view in chain.views.values()]

    def forward(self, raw: Mapping[str, Tree], prefix: str = "") -> tuple[Tree, Tensor | None]:
        """The model's input and the action mask, from a batch of each of `views`."""
        return self._chain.run(raw, prefix)

    def to_env(self, actions: Tree) -> Tree:
        for connector in reversed(self.connectors):
            actions = connector.to_env(actions)
        return self.action_map.to_env(actions)

    def process(self, episodes: Episodes) -> None:
        for connector in self._processors:
            connector.process(episodes)

    def observe(self, episodes: Episodes, to_tensors: Callable[[Tree], Tree]) -> None:
        # Last first, so that each connector sees its input under the statistics that the steps were taken with.
        for chain in reversed(self._observer_chains):
            rows = episodes.step_rows
            for start in range(0, len(rows), 4096):
                block = rows[start : start + 4096]
                raw = {name: episodes.view(view, block) for name, view in chain.views.items()}
                with torch.no_grad():
                    chain.run(to_tensors(raw), observe=True)


def _without_mask(spaces: Spaces) -> Space:
    if not isinstance(spaces.observation, Dict):
        return spaces.observation
    rest, mask = split_mask(dict(spaces.observation.spaces))
    if mask is not None and (width := sum(leaf.size for leaf in leaves(zeros(mask)))) != mask_width(spaces.action):
        raise UserError(
            f"The action mask has {width} entries, but {spaces.action} has {mask_width(spaces.action)} discrete "
            "choices. Give one entry for each choice, or name that observation something other than action_mask."
        )
    return Dict(list(rest.items())) if isinstance(rest, dict) else rest


class _Chain:
    """For stacked frames of normalised observations, the normaliser must run at each of the stack's shifts."""

    def __init__(self, stages: Sequence[Connector]) -> None:
        self.stages: list[tuple[Connector, Shifts]] = []
        raw: dict[str, set[int]] = {}
        shapes = {}
        at: Shifts = _NOW
        for stage in reversed(stages):
            self.stages.insert(0, (stage, at))
            needed: dict[str, set[int]] = {}
            for name, view in stage.views.items():
                _check_acting_view(stage, name, view)
                needed.setdefault(view.column, set()).update(shift + offset for shift in view.shifts for offset in at)
                shapes[view.column] = view.shape
            if at != _NOW:
                needed.setdefault(PRESENT, set()).update(at)
            at = tuple(sorted(needed.pop("obs", _NOW)))
            for column, shifts in needed.items():
                raw.setdefault(column, set()).update(shifts)
        self.shifts = {"obs": tuple(sorted({0, *at}))} | {column: tuple(sorted(s)) for column, s in raw.items()}
        self.views = {
            _view_name(column): View(column, 0 if shifts == _NOW else shifts, shape=shapes.get(column, ()))
            for column, shifts in self.shifts.items()
        }

    def run(self, raw: Mapping[str, Tree], prefix: str = "", *, observe: bool = False) -> tuple[Tree, Tensor | None]:
        windows = {column: _Window(raw[prefix + _view_name(column)], shifts) for column, shifts in self.shifts.items()}
        obs, mask = split_mask(windows["obs"].values)
        if mask is not None:
            parts = leaves(_Window(mask, self.shifts["obs"]).at(_NOW))
            mask = torch.cat([part.reshape(len(part), -1) != 0 for part in parts], dim=1)
        windows["obs"] = _Window(obs, self.shifts["obs"])
        for stage, at in self.stages:
            views = {name: windows[view.column].view(view, at) for name, view in stage.views.items()}
            if observe and stage is self.stages[-1][0]:
                stage.observe(**views)
                break
            obs = stage.forward(**views)
            if at != _NOW:
                # Positions before the episode's start are zeros to the next connector, as they are in the raw data.
                obs = zero_unless(windows[PRESENT].at(at), obs)
                obs = tree_map(functools.partial(torch.unflatten, dim=0, sizes=(-1, len(at))), obs)
            windows["obs"] = _Window(obs, at)
        return obs, mask


def _check_acting_view(stage: Connector, name: str, view: View) -> None:
    where = f"{type(stage).__name__}.views['{name}']"
    if view.column == "infos":
        raise UserError(f"{where} must be a tensor. Name one numeric entry, as in View('infos.speed').")
    if not view.known_when_acting:
        raise UserError(
            f"{where} asks for {view.column} at shift {max(view.shifts)}, which is not known when acting: observations "
            "and infos reach shift 0, and other columns -1. Read later steps in `process`, with `chunk_views`."
        )


def _view_name(column: str) -> str:
    return "obs" if column == "obs" else f"view.{column}"


def zero_unless(keep: Tensor, values: Tree) -> Tree:
    """`values` where `keep`, which spans their leading axes, and zeros elsewhere."""
    return tree_map(
        lambda v: torch.where(keep.view(*keep.shape, *[1] * (v.ndim - keep.ndim)), v, v.new_zeros(())), values
    )


def select(values: Tensor, positions: Sequence[int]) -> Tensor:
    """`values[:, positions]`, as a slice where that is possible."""
    if list(positions) == list(range(positions[0], positions[-1] + 1)):
        return values[:, positions[0] : positions[-1] + 1]
    return torch.stack([values[:, position] for position in positions], dim=1)


@dataclass
class _Window:
    """A column at some shifts: [B, shifts, ...], or [B, ...] where the only shift is 0."""

    values: Tree
    shifts: Shifts

    def at(self, offsets: Shifts) -> Tree:
        return self.view(_THIS_STEP, offsets)

    def view(self, view: View, offsets: Shifts) -> Tree:
        """The view as seen from each offset, [B * offsets, ...]."""
        if self.shifts == _NOW:
            return tree_map(lambda leaf: leaf.unsqueeze(1), self.values) if view.stacked else self.values
        positions = [self.shifts.index(offset + shift) for offset in offsets for shift in view.shifts]
        axes = (-1, len(view.shifts)) if view.stacked else (-1,)
        return tree_map(lambda leaf: select(leaf, positions).reshape(*axes, *leaf.shape[2:]), self.values)


_THIS_STEP = View("obs")
