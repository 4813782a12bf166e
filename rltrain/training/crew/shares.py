"""A run's settings are totals. This works out each learner's share of them."""

import logging
from collections.abc import Mapping
from typing import Any

from rltrain.config.overriding import with_values
from rltrain.config.schema import Config, Part
from rltrain.support.seeding import derive_seed


def share(total: int, learners: int) -> int:
    return -(-total // learners)


def learners_in(checkpoint: Mapping[str, Any]) -> int:
    return 1 + len(checkpoint["run"].get("others", ()))


def with_equal_envs(config: Config) -> Config:
    asked = config.value("runner.num_envs")
    if not asked or asked == (envs := share(asked, config.learners) * config.learners):
        return config
    if "runner.num_envs" not in config.unset:
        message = "Each of the %d learners needs as many envs, so %d run, not runner.num_envs=%d."
        logging.getLogger("rltrain").warning(message, config.learners, envs, asked)
    return with_values(config, {"runner.num_envs": envs})


def runner_config(config: Config, rank: int, renewal: int) -> Config:
    """What a learner's runner is told. A `renewal` gives new seeds to envs that start again in a resumed run."""
    if config.learners == 1 and not renewal:
        return config
    seed = derive_seed(config.seed, "learner", rank, renewal)
    return with_values(config, {"seed": seed, **_shares(config, config.learners, "runner.num_envs", "runner.workers")})


def buffer_part(config: Config, learners: int) -> Part:
    return (config if learners == 1 else with_values(config, _shares(config, learners, "buffer.capacity"))).buffer


def _shares(config: Config, learners: int, *keys: str) -> dict[str, int]:
    return {key: share(total, learners) for key in keys if (total := config.value(key))}
