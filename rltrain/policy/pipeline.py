"""A policy's connectors in order. One pipeline serves acting, learning, evaluation and export."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Dict, Space
from torch import Tensor, nn

from rltrain.distributions import mask_width
from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.episodes.views import PRESENT, View
from rltrain.errors import UserError
from rltrain.policy.actions import ActionMap
from rltrain.policy.connectors import Connector, ConnectorSetup, zero_unless
from rltrain.policy.normalization import BoundedReturns, RewardScaler, Standardizer
from rltrain.spaces import Spaces, split_mask, zeros
from rltrain.trees import Tree, leaves, tree_map

Shifts = tuple[int, ...]
ToTensors = Callable[[Tree], Tree]
_NOW = (0,)


def _overrides(connector: Connector, method: str) -> bool:
    return getattr(type(connector), method) is not getattr(Connector, method)


class Pipeline(nn.Module):
    """Connectors in order. It works out which raw steps the last connector's output depends on, as `views`."""

    def __init__(
        self, spaces: Spaces, factories: Sequence[Any], gamma: float, *, normalize: bool = False, replayed: bool = False
    ) -> None:
        super().__init__()
        self.action_map = ActionMap(spaces.action)
        setup = ConnectorSetup(_without_mask(spaces), self.action_map.policy_space, gamma, normalize, replayed)
        self.connectors: list[Connector] = []
        setups = [setup]
        for factory in factories:
            self.connectors.append(factory(setups[-1]))
            setups.append(dataclasses.replace(setup, observation_space=self.connectors[-1].observation_space))
        self.observation_space = setups[-1].observation_space
        # The user's connectors see the env's units, so the run's own normalisers come as late as they can.
        place, self.standardizer = len(self.connectors), None
        while place and (self.connectors[place - 1].takes_any_units or not _is_stage(self.connectors[place - 1])):
            place -= 1
        done = place and isinstance(self.connectors[place - 1], Standardizer)
        if normalize and not done and (standardizer := Standardizer(None, setups[place])).parts:
            self.standardizer, self.observation_space = standardizer, standardizer.observation_space
            for i in (i for i in range(place, len(factories)) if _is_stage(self.connectors[i])):
                self.connectors[i] = factories[i](dataclasses.replace(setup, observation_space=self.observation_space))
                self.observation_space = self.connectors[i].observation_space
        self.parts = nn.ModuleList(self.connectors)
        scaled = any(isinstance(connector, RewardScaler) for connector in self.connectors)
        self.scaler = BoundedReturns(setup) if normalize and not scaled else None

        own = [] if self.standardizer is None else [self.standardizer]
        stages = list(filter(_is_stage, [*self.connectors[:place], *own, *self.connectors[place:]]))
        self._chain = _Chain(stages)
        self.views = self._chain.views
        self._observers = [_Chain(stages[: i + 1]) for i, stage in enumerate(stages) if _overrides(stage, "observe")]
        self.chunk_views = [view for connector in self.connectors for view in connector.chunk_views]
        self.chunk_views += [view for chain in self._observers for view in chain.views.values()]
        # Replayed steps come a few at a time, and the run's own statistics cost less for many at once.
        self._deferred = [chain for chain in self._observers if replayed and chain.last in own]
        self.processors = [connector for connector in self.connectors if _overrides(connector, "process")]
        self.processors += [] if self.scaler is None or replayed else [self.scaler]
        self._adjusters = self.connectors + ([] if self.scaler is None else [self.scaler])
        self._prompt = [chain for chain in reversed(self._observers) if chain not in self._deferred]
        self.defers = normalize and replayed
        """Whether fresh steps must also go to `catch_up`, which may get those of many iterations at once."""

    def forward(self, raw: Mapping[str, Tree], prefix: str = "") -> tuple[Tree, Tensor | None]:
        """The model's input and the action mask, from a batch of each of `views`."""
        return self._chain.run(raw, prefix)

    def to_env(self, actions: Tree) -> Tree:
        for connector in reversed(self.connectors):
            actions = connector.to_env(actions)
        return self.action_map.to_env(actions)

    def process(self, episodes: Episodes) -> None:
        for connector in self.processors:
            connector.process(episodes)

    def adjust_batch(self, batch: dict[str, Any]) -> None:
        batch["reward_unit"] = 1.0
        for connector in self._adjusters:
            connector.adjust_batch(batch)

    def prime(self, episodes: Episodes, to_tensors: ToTensors) -> None:
        for chain in self._observers:
            chain.show(episodes, to_tensors, chain.last.prime)

    def observe(self, episodes: Episodes, to_tensors: ToTensors) -> None:
        # Last first, so that each connector sees its input under the statistics that the steps were taken with.
        for chain in self._prompt:
            chain.show(episodes, to_tensors, chain.last.observe)

    def catch_up(self, episodes: Episodes, to_tensors: ToTensors) -> None:
        for chain in self._deferred:
            chain.show(episodes, to_tensors, chain.last.observe)
        if self.scaler is not None:
            self.scaler.take(episodes)


def _is_stage(connector: Connector) -> bool:
    return _overrides(connector, "forward") or _overrides(connector, "observe")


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
        self._lookback = self.views["obs"].lookback

    @property
    def last(self) -> Connector:
        return self.stages[-1][0]

    def show(self, episodes: Episodes, to_tensors: ToTensors, method: Callable[..., None]) -> None:
        """Call a method of the last stage with its views at the steps."""
        rows = episodes.step_rows
        if type(self.last) is Standardizer and self._lookback:
            # The zeros before an episode's start are no values of the env's, and would swamp those far from 0.
            whole = rows[concatenated_ranges(episodes.t_started, episodes.lengths) >= self._lookback]
            rows = whole if len(whole) else rows
        for start in range(0, len(rows), 4096):
            raw = {name: episodes.view(view, rows[start : start + 4096]) for name, view in self.views.items()}
            with torch.no_grad():
                self.run(to_tensors(raw), ending=method)

    def run(
        self, raw: Mapping[str, Tree], prefix: str = "", *, ending: Callable[..., None] | None = None
    ) -> tuple[Tree, Tensor | None]:
        windows = {column: _Window(raw[prefix + _view_name(column)], shifts) for column, shifts in self.shifts.items()}
        obs, mask = split_mask(windows["obs"].values)
        if mask is not None:
            parts = leaves(_Window(mask, self.shifts["obs"]).at(_NOW))
            mask = torch.cat([part.reshape(len(part), -1) != 0 for part in parts], dim=1)
        windows["obs"] = _Window(obs, self.shifts["obs"])
        for stage, at in self.stages:
            views = {name: windows[view.column].view(view, at) for name, view in stage.views.items()}
            if ending and stage is self.last:
                ending(**views)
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
