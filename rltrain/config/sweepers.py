"""The settings of the searches: `hydra/sweeper=optuna`, `halving` and `pbt`."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from rltrain.support.fields import setting

SEARCH_TARGET = "hydra_plugins.rltrain_search.SearchSweeper"


@dataclass(kw_only=True)
class SearchConfig:
    _target_: str = SEARCH_TARGET
    _recursive_: bool = False
    _method_: str = MISSING
    params: dict[str, Any] | None = setting(None, "The settings to search, for a file; as on the command line")
    max_batch_size: int | None = setting(None, "The most jobs that the launcher gets at once", at_least=1)


@dataclass(kw_only=True)
class HalvingConfig(SearchConfig):
    _method_: str = "halving"
    n_trials: int = setting(27, "Trials at the start", at_least=1, at_most=100_000)
    rounds: int = setting(3, "The last one ends with the budget; 1 is a plain random search", at_least=1, at_most=20)
    factor: float = setting(3.0, "One trial in this many goes on, to this many times the steps", above=1, at_most=100)


@dataclass(kw_only=True)
class PBTConfig(SearchConfig):
    _method_: str = "pbt"
    n_trials: int = setting(8, "Members of the population", at_least=2, at_most=100_000)
    rounds: int = setting(10, "Equal parts of the budget, between which members compare", at_least=2, at_most=10_000)
    replace: float = setting(0.5, "This share of the members, the worst, copy the best", above=0, at_most=0.5)
    factor: float = setting(3.0, "A copied setting is multiplied or divided by up to this", above=1, at_most=100)
    replay: str | None = setting(None, "Train once by this schedule.json, in place of searching")


@dataclass(kw_only=True)
class OptunaConfig(SearchConfig):
    defaults: list[Any] = field(default_factory=lambda: [{"sampler": "tpe"}])
    _method_: str = "optuna"
    sampler: Any = MISSING
    n_trials: int = setting(20, "Trials in all", at_least=1)
    n_jobs: int = setting(2, "Trials that are asked for at a time", at_least=1)
    direction: Any = setting(None, "minimize or maximize; by default the objective's")
    storage: str | None = setting(None, "A database for the study, such as sqlite:///study.db")
    study_name: str | None = setting(None, "The study in that database, which is added to if it exists")
    custom_search_space: str | None = setting(None, "A function of the config and Optuna's trial, as module.name")
    max_failure_rate: float = setting(1.0, "Has no effect: a search goes on after any failure")


_TPE = "consider_prior prior_weight consider_magic_clip consider_endpoints n_startup_trials n_ei_candidates"
_SAMPLERS = {
    "tpe": ("TPESampler", f"{_TPE} multivariate warn_independent_sampling"),
    "motpe": ("TPESampler", _TPE),
    "random": ("RandomSampler", ""),
    "grid": ("GridSampler", ""),
    "nsgaii": ("NSGAIISampler", "population_size mutation_prob crossover_prob swapping_prob constraints_func"),
    "cmaes": (
        "CmaEsSampler",
        "x0 sigma0 independent_sampler warn_independent_sampling consider_pruned_trials restart_strategy inc_popsize "
        "use_separable_cma source_trials",
    ),
}
"""Optuna's class, and the arguments that need no `+`. One that is left at null has Optuna's default."""


def store() -> None:
    configs = ConfigStore.instance()
    for config in (HalvingConfig, PBTConfig, OptunaConfig):
        configs.store(config._method_, config, group="hydra/sweeper", provider="rltrain")
    for name, (sampler, arguments) in _SAMPLERS.items():
        node = {"_target_": f"optuna.samplers.{sampler}"} | dict.fromkeys(["seed", *arguments.split()])
        configs.store(name, node, group="hydra/sweeper/sampler", provider="rltrain")
