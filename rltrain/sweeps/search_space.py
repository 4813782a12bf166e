"""Makes `seed=0,1,2` and `range(...)` mean to Optuna what they mean in a plain sweep."""

from decimal import Decimal
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from rltrain.config import compose
from rltrain.errors import UserError


def adapt(config: DictConfig) -> list[int]:
    """Rewrite what the sweeper is about to read. Returns the seeds that each trial runs with, if they were swept."""
    sweeper = config.hydra.sweeper
    params: Any = OmegaConf.to_container(sweeper.params, resolve=False) if sweeper.params else {}
    lines = [*(f"{key}={value}" for key, value in params.items()), *compose.task_overrides(config.hydra)]
    on_grid = str(sweeper.sampler["_target_"]).endswith("GridSampler")
    seeds: list[int] = []
    kept: list[tuple[str, str]] = []
    for line, override in zip(lines, map(compose.parse, lines), strict=True):
        key = override.get_key_element()
        if override.key_or_group == "seed":
            seeds = _seeds(override) if override.is_sweep_override() else []
        if override.is_range_sweep():
            line = f"{key}={_closed(override, on_grid=on_grid)}"
        kept.append((key, "" if seeds and override.key_or_group == "seed" else line))
    if params:
        sweeper.params = {key: line.partition("=")[2] for key, line in kept[: len(params)] if line}
    config.hydra.overrides.task = [line for _, line in kept[len(params) :] if line]
    return seeds


def _seeds(override: Override) -> list[int]:
    seeds = compose.values_of(override)
    if not seeds or not all(type(seed) is int and seed >= 0 for seed in seeds):
        raise UserError(
            f"{override.input_line} cannot work: a search runs each trial with every seed. "
            "List whole numbers from 0 up, as in seed=0,1,2 or 'seed=range(3)'."
        )
    return sorted(set(seeds))


def _closed(override: Override, *, on_grid: bool) -> str:
    """Optuna's ranges run upwards and include their end. Its grid sampler drops the last step of one."""
    sweep: Any = override.value()
    values = sweep.range() if sweep.step else ()
    values = values if isinstance(values, range) else list(values)
    if not values:
        raise UserError(f"{override.input_line} has no values. A range stops before its end: range(1,3) is 1 and 2.")
    if on_grid:
        return f"choice({','.join(map(str, values))})"
    # In decimals, as Optuna counts the steps: it would cut a range whose end is a rounding short of the last.
    first, step = Decimal(str(values[0])), Decimal(str(sweep.step))
    low, high = sorted([first, first + (len(values) - 1) * step])
    return f"range({low:f},{high:f},{abs(step):f})"
