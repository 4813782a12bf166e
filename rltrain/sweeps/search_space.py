"""What a search may vary. `seed=0,1,2` and `range(...)` mean what they mean in a plain sweep."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from hydra.core.override_parser.types import Override, Transformer
from omegaconf import DictConfig, OmegaConf

from rltrain.config import compose
from rltrain.errors import UserError


@dataclass(frozen=True)
class Dimension:
    """A list of choices, a range, or else an interval."""

    values: Sequence[Any] = ()
    """Of choices and ranges."""
    texts: Mapping[Any, str] = field(default_factory=dict)
    """Of choices, each as an override writes it."""
    low: float = 0
    high: float = 0
    step: float | None = None
    log: bool = False

    def draw(self, rng: random.Random) -> Any:
        share = rng.random()  # the one method whose numbers Python keeps from version to version
        if self.values:
            return self.values[int(share * len(self.values))]
        is_whole = isinstance(self.low, int)
        low, high = self.low, self.high + is_whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return min(max(math.floor(value) if is_whole else rounded(value), self.low), self.high)


def rounded(value: float) -> float:
    """Short enough to read, and the same on machines whose last digits differ."""
    return float(f"{value:.6g}")


@dataclass(frozen=True)
class SearchSpace:
    dimensions: dict[str, Dimension]
    fixed: dict[str, str]
    """The overrides that every trial has, by their keys."""
    seeds: list[int]
    """Those that each trial runs with, if they were swept."""

    @classmethod
    def of(cls, config: DictConfig, *, first_release: bool = False) -> SearchSpace:
        """In a search that the first release began, the seed is a setting like any other, and a range has its end."""
        params: Any = config.hydra.sweeper.params and OmegaConf.to_container(config.hydra.sweeper.params)
        lines = [*(f"{key}={value}" for key, value in (params or {}).items()), *compose.task_overrides(config.hydra)]
        space = cls({}, {}, [])
        for key, override in {item.get_key_element(): item for item in map(compose.parse, lines)}.items():
            if not override.is_sweep_override():
                space.fixed[key] = str(override.input_line)
            elif override.key_or_group == "seed" and not first_release:
                space.seeds.extend(_seeds(override))
            else:
                space.dimensions[key] = _dimension(override, with_end=first_release)
        return space

    def draw(self, rng: random.Random) -> dict[str, Any]:
        return {key: dimension.draw(rng) for key, dimension in self.dimensions.items()}

    def lines(self, settings: Mapping[str, Any]) -> list[str]:
        known = self.dimensions
        return [
            f"{key}={known[key].texts.get(value, value) if key in known else value}" for key, value in settings.items()
        ]

    def settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        """What `lines` was given for a trial with these overrides."""
        found = {}
        for key, _, text in (line.partition("=") for line in overrides):
            if key not in self.fixed:
                choices = self.dimensions.get(key, Dimension()).texts
                by_text = {written: value for value, written in choices.items()}
                found[key] = by_text[text] if text in by_text else compose.parse(f"{key}={text}").value()
        return found


def _seeds(override: Override) -> list[int]:
    seeds = compose.values_of(override)
    if not seeds or not all(type(seed) is int and seed >= 0 for seed in seeds):
        raise UserError(
            f"{override.input_line} cannot work: a search runs each trial with every seed. "
            "List whole numbers from 0 up, as in seed=0,1,2 or 'seed=range(3)'."
        )
    return sorted(set(seeds))


def _dimension(override: Override, *, with_end: bool) -> Dimension:
    sweep: Any = override.value()
    if override.is_interval_sweep():
        log = "log" in sweep.tags
        if not (-math.inf < sweep.start <= sweep.end < math.inf) or (log and sweep.start <= 0):
            raise UserError(f"{override.input_line} needs finite ends, the lower one first{' and above 0' * log}.")
        return Dimension(low=sweep.start, high=sweep.end, log=log)
    sweep.shuffle = False  # a resumed search must meet the same order
    if override.is_choice_sweep():
        texts = dict(zip(override.sweep_iterator(Transformer.encode), override.sweep_string_iterator(), strict=True))
        return Dimension(list(texts), texts)
    # In decimals, as Optuna counts the steps: it would cut a range whose end is a rounding short of the last.
    start, stop, step = (Decimal(str(number)) for number in (sweep.start, sweep.stop, sweep.step))
    plain = sweep.range() if step else ()
    count = len(plain if isinstance(plain, range) else list(plain))
    count = math.floor((stop - start) / step) + 1 if with_end and step else count
    if count < 1:
        raise UserError(f"{override.input_line} has no values. A range stops before its end: range(1,3) is 1 and 2.")
    first, size = min(start, start + (count - 1) * step), abs(step)
    if isinstance(plain, range):
        whole = range(int(first), int(first + count * size), int(size))
        return Dimension(whole, low=whole[0], high=whole[-1], step=whole.step)
    values = [float(first + i * size) for i in range(count)]
    return Dimension(values, low=values[0], high=values[-1], step=float(size))
