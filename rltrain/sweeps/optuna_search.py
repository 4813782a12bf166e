"""Optuna chooses each trial from the scores so far, through its ask and tell interface."""

import contextlib
import itertools
import logging
import random
import shutil
from pathlib import Path
from typing import Any

import optuna
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from rltrain.config.sweepers import OptunaConfig
from rltrain.errors import UserError
from rltrain.sweeps.loop import Contender, SearchLoop
from rltrain.sweeps.search_space import Dimension


def search(loop: SearchLoop, config: OptunaConfig) -> None:
    optuna.logging.set_verbosity(logging.WARNING)  # the jobs report their own failures, and the table their results
    study = _Study(loop, config)
    trials: list[Contender] = []
    try:
        for numbers in itertools.batched(range(config.n_trials), config.n_jobs, strict=False):
            if not (batch := [trial for number in numbers if (trial := study.ask(number))]):
                break
            trials += loop.play(batch)
            for trial in batch:
                study.tell(trial.number, trial.score)
    finally:
        for number in list(study.open):  # in a storage they would count as running for ever
            study.tell(number, None)
    winner = min(trials, key=lambda trial: loop.objective.rank_key(trial.score), default=None)
    loop.conclude(winner if winner and winner.score is not None else None, study.best())


class _Study:
    def __init__(self, loop: SearchLoop, config: OptunaConfig) -> None:
        self._loop, dimensions = loop, loop.space.dimensions
        self._distributions = {key: distribution(dimension) for key, dimension in dimensions.items()}
        self._extend = config.custom_search_space and instantiate(
            {"_target_": config.custom_search_space, "_partial_": True}
        )
        # With one seed, each launch would add the same trials to a storage.
        arguments: dict[str, Any] = {"seed": None if config.storage else loop.seed}
        arguments |= {name: value for name, value in config.sampler.items() if value is not None}
        self._grid = None
        if str(arguments["_target_"]).endswith(".GridSampler"):  # which only works inside `Study.optimize`
            for key in (key for key, dimension in dimensions.items() if not dimension.values):
                raise UserError(f"A grid needs a list or a range for {key}, not an interval.")
            points = list(itertools.product(*(dimension.values for dimension in dimensions.values())))
            random.Random(arguments["seed"]).shuffle(points)
            self._grid = (dict(zip(dimensions, point, strict=True)) for point in points)
            arguments = {"_target_": "optuna.samplers.RandomSampler"}
        try:
            sampler = instantiate(arguments, _convert_="all")
        except InstantiationException as error:
            raise UserError(f"Optuna refuses hydra.sweeper.sampler: {error.__cause__ or error}") from None
        direction: Any = "minimize" if loop.objective.minimize else "maximize"
        self._study = optuna.create_study(
            storage=config.storage and _storage(config.storage),
            study_name=config.study_name,
            sampler=sampler,
            direction=direction,
            load_if_exists=True,
        )
        if self._study.direction.name.lower() != direction:
            raise UserError(f"The study {config.study_name} has the other direction. Choose another study_name.")
        self.open: dict[int, optuna.Trial] = {}

    def ask(self, number: int) -> Contender | None:
        """`None` once a grid is used up."""
        space, job = self._loop.space, self._loop.sweep.job(number)
        recorded = space.settings(job.overrides) if job else None
        if self._grid:
            tried = [trial.params for trial in self._study.get_trials(deepcopy=False)]
            if (point := recorded or next((point for point in self._grid if point not in tried), None)) is None:
                return None
            self._study.enqueue_trial(point)
        trial = self._next()
        if recorded and trial.params != recorded:  # another version of Optuna began this search
            self._study.tell(trial, state=TrialState.FAIL)
            self._study.enqueue_trial(recorded)
            trial = self._next()
        self.open[number] = trial
        return Contender(number, job.overrides, trial.params) if job else self._loop.enter(number, trial.params)

    def _next(self) -> optuna.Trial:
        trial = self._study.ask(self._distributions)
        if self._extend:
            self._extend(self._loop.config, trial)
        return trial

    def tell(self, number: int, score: float | None) -> None:
        self._study.tell(self.open.pop(number), score, TrialState.FAIL if score is None else TrialState.COMPLETE)

    def best(self) -> tuple[dict[str, Any], float | None] | None:
        """In a storage, it may be a trial of an earlier sweep."""
        with contextlib.suppress(ValueError):  # no trial is complete
            return self._study.best_params, self._study.best_value
        return None


def distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.texts:
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def _storage(url: str) -> optuna.storages.RDBStorage:
    """An older Optuna cannot read upgraded tables, so only a file, of which a copy can be kept, is upgraded unasked."""
    try:
        storage = optuna.storages.RDBStorage(url, skip_compatibility_check=True)
    except (SQLAlchemyError, ImportError) as error:
        raise UserError(f"hydra.sweeper.storage cannot be opened: {str(error).splitlines()[0]}") from None
    if (version := storage.get_current_version()) == storage.get_head_version():
        return storage
    if version not in storage.get_all_versions():
        raise UserError("A newer Optuna wrote hydra.sweeper.storage. Upgrade Optuna.")
    if storage.engine.name != "sqlite":
        raise UserError(
            "An older Optuna wrote hydra.sweeper.storage. Back it up, then run: optuna storage upgrade --storage URL"
        )
    file = Path(str(storage.engine.url.database))
    if not (copy := file.with_name(f"{file.name}.{version}")).exists():
        shutil.copyfile(file, copy)
    storage.upgrade()
    logging.getLogger("rltrain").warning("%s was upgraded for this Optuna. %s is as it was.", file, copy)
    return optuna.storages.RDBStorage(url)
