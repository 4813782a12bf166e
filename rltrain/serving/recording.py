"""Plays a saved policy or a rule, and writes its episodes as a dataset."""

import contextlib
import dataclasses
import errno
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config.dataset import minari_root
from rltrain.config.overriding import with_overrides
from rltrain.datasets.summary import Summary
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError, require
from rltrain.persistence.rule_run import RuleRun
from rltrain.persistence.saved_run import SavedRun
from rltrain.policy.module import PolicyModule
from rltrain.protocols import EnvSource
from rltrain.sampling.evaluation import episode_shares
from rltrain.sampling.sampler import Sampler
from rltrain.sampling.settings import SamplerSettings
from rltrain.serving.csv_log import write_csv
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.trees import leaves, tree_map

_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v[0-9]+")
_NO_ROOM = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
)
_ENDLESS = 100_000
_BATCH_BYTES, _ARRAY_BYTES = 2**25, 2**13


def record(
    run: SavedRun | RuleRun, count: int, actions: str, *, folder: Path, dataset_id: str | None
) -> tuple[Path, Summary]:
    """`actions` is greedy, exploring or random. A .csv file, or a Minari id, takes the place of the folder."""
    if isinstance(run, RuleRun) and actions != "greedy":
        raise UserError("A rule acts in one way only. Leave --explore and --random out, and draw noise in the rule.")
    if dataset_id is not None:
        if not _ID.fullmatch(dataset_id):
            raise UserError(f"'{dataset_id}' is no Minari id. Write it as name-v0 or namespace/name-v0.")
        folder = minari_root() / dataset_id
    folder = folder.resolve()  # Minari fails on a relative path
    if folder.exists():
        raise UserError(f"{folder} exists already. Choose another --output or --id, or remove it.")
    source = run.env_source()
    if set(source.agents()) != {None}:
        raise UserError("A dataset holds the steps of one agent, and this env has several.")
    module = run.modules[run.lineup.seatings[0][None]]
    if actions == "random":
        module.algorithm = with_overrides(run.values, ["algorithm=random"]).algorithm.build(module.setup)
    player = "rule" if isinstance(run, RuleRun) else run.config.algorithm.plugin.name
    metadata = {
        "dataset_id": dataset_id or (folder.name if _ID.fullmatch(folder.name) else f"{actions}-v0"),
        "algorithm_name": "random" if actions == "random" else player,
        "description": f"{count} episodes of {source.name} with {actions} actions, recorded by rltrain.",
    }
    seed = derive_seed(run.config.seed, "recording", actions)
    made = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Under a hidden name until it is complete, so that an interrupted recording is not taken for a dataset.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch, global_generators(seed):
            partial = Path(scratch, "dataset")
            episodes = _play(run, source, module, count, seed, explore=actions != "greedy")
            if folder.suffix.lower() == ".csv":
                summary = write_csv(partial, episodes)
            else:
                summary = _write(partial, episodes, source, getattr(source, "spec", None), metadata)
            partial.rename(folder)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise UserError(f"Cannot write in {folder.parent}: {error.strerror}. Choose another --output.") from None
    finally:
        for parent in made:
            with contextlib.suppress(OSError):
                parent.rmdir()
    return folder, summary


def _play(
    run: SavedRun | RuleRun, source: EnvSource, module: PolicyModule, count: int, seed: int, *, explore: bool
) -> Iterator[Episodes]:
    """Whole episodes, one at a time, with the actions that the env received."""
    evaluation = run.config.eval
    horizon = evaluation.horizon or run.config.value("runner.horizon")
    settings = SamplerSettings(num_envs=min(evaluation.num_envs, count), explore=explore, horizon=horizon)
    sampler = Sampler(source, run.modules, run.lineup, settings, module.accelerator)
    chunks: dict[Any, list[Any]] = defaultdict(list)
    try:
        sampler.reset(seed)
        left = episode_shares(count, settings.num_envs)
        while left.any():
            (fresh,) = sampler.sample(ticks=100).episodes.values()
            actions = module.accelerator.on_arrays(module.pipeline.to_env, fresh.columns["actions"])
            columns = {"obs": fresh.columns["obs"], "actions": actions, "rewards": fresh.columns["rewards"]}
            envs = fresh.ids % settings.num_envs  # a tape's ids step by its number of slots
            for env, chunk in zip(envs, dataclasses.replace(fresh, columns=columns), strict=True):
                if not left[env]:
                    continue
                chunks[chunk.id_].append(chunk)
                if chunk.is_done:
                    whole, *rest = chunks.pop(chunk.id_)
                    for later in rest:
                        whole.concat_episode(later)
                    left[env] -= 1
                    yield Episodes.from_episodes([whole])
                elif chunk.t > _ENDLESS and not (horizon or source.time_limit):
                    raise UserError(f"An episode has passed {_ENDLESS:,} steps. Set its length with eval.horizon.")
    finally:
        sampler.envs.close()


def _write(
    folder: Path, episodes: Iterable[Episodes], source: EnvSource, spec: Any, metadata: dict[str, str]
) -> Summary:
    minari, spaces, summary = require("minari", extra="datasets"), source.agents()[None], Summary()
    folder.mkdir()
    _check_room(folder, 0)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", spaces.observation, spaces.action, spec, jpeg_encoding=False
    )
    storage.update_metadata(metadata | {"minari_version": minari.__version__})

    def buffer(episode: Episodes) -> Any:
        summary.add(episode)
        is_last = np.arange(episode.steps) == episode.steps - 1
        return minari.data_collector.EpisodeBuffer(
            observations=episode.columns["obs"],
            actions=tree_map(lambda leaf: leaf[:-1], episode.columns["actions"]),
            rewards=episode.columns["rewards"][:-1],
            terminations=is_last & episode.terminated,
            truncations=is_last & episode.truncated,
        )

    for batch, size in _batches(episodes):  # each call opens the file and reads its whole index
        _check_room(folder, size)
        storage.update_episodes(map(buffer, batch))
    return summary


def _batches(episodes: Iterable[Episodes]) -> Iterator[tuple[list[Episodes], int]]:
    """Each with a bound on the bytes that HDF5 takes for it, also for the flags and the group."""
    batch, size = [], 0
    for episode in episodes:
        batch.append(episode)
        size += sum(2 * leaf.nbytes + _ARRAY_BYTES for leaf in leaves(episode.columns)) + 3 * _ARRAY_BYTES
        if size >= _BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def _check_room(folder: Path, size: int) -> None:
    """HDF5 crashes the process after a write has failed, so a plain file tries that write first."""
    with tempfile.TemporaryFile(dir=folder) as trial:
        trial.seek(max((path.stat().st_size for path in folder.glob("data/*")), default=0))
        trial.write(bytes(size + 2**17))
