"""Made-up episodes, writers of each format, and a quick way to train on them."""

import base64
import csv
import json
import pickle
from dataclasses import dataclass

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rltrain


@dataclass
class Story:
    """An episode as plain lists."""

    obs: list
    actions: list
    rewards: list
    terminated: bool


def stories(rng, count, longest=12):
    def story(steps):
        obs = rng.normal(size=(steps + 1, 2)).round(4).tolist()
        return Story(obs, rng.integers(3, size=steps).tolist(), rng.random(steps).round(2).tolist(), rng.random() < 0.5)

    return [story(steps) for steps in rng.integers(1, longest + 1, count)]


def stories_of(episodes):
    assert (episodes.terminated != episodes.truncated).all()
    columns = [(e.get_observations(), e.get_actions(), e.get_rewards(), e.is_terminated) for e in episodes]
    return [Story(obs.tolist(), actions.tolist(), rewards.tolist(), end) for obs, actions, rewards, end in columns]


def flat(told, *, without=("episode", "step")):
    rows = [
        {
            "episode": number,
            "step": t,
            "observations": story.obs[t],
            "actions": story.actions[t],
            "rewards": story.rewards[t],
            "next_observations": story.obs[t + 1],
            "terminals": t + 1 == len(story.rewards) and story.terminated,
            "timeouts": t + 1 == len(story.rewards) and not story.terminated,
        }
        for number, story in enumerate(told)
        for t in range(len(story.rewards))
    ]
    return {name: np.array([row[name] for row in rows]) for name in rows[0] if name not in without}


def take(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


def packed(array, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(array, protocol))).decode()


def cells(columns):
    """A header and rows, with a column for each entry of a vector."""
    wide = {}
    for name, values in columns.items():
        wide |= {name: values} if values.ndim == 1 else {f"{name}_{i}": entry for i, entry in enumerate(values.T)}
    return [list(wide), *([str(value) for value in row] for row in zip(*wide.values(), strict=True))]


def write(path, columns):
    match path.suffix:
        case ".npz":
            np.savez_compressed(path, **columns)
        case ".h5":
            with h5py.File(path, "w") as file:
                file.update(columns)
        case ".parquet":
            pq.write_table(pa.table({name: values.tolist() for name, values in columns.items()}), path, 50)
        case ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(cells(columns))
        case ".json":
            batches = (take(columns, slice(i, i + 7)) for i in range(0, len(columns["observations"]), 7))
            lines = ({name: values.tolist() for name, values in batch.items()} for batch in batches)
            path.write_text("".join(json.dumps({"type": "SampleBatch", **line}) + "\n" for line in lines))
    return path


def bandit(actions, rewards, obs=None):
    """Episodes of one step."""
    obs = np.zeros((len(actions), 1)) if obs is None else obs
    ends = np.ones(len(actions), bool)
    return {"observations": obs, "actions": actions, "rewards": rewards, "terminals": ends, "timeouts": ~ends}


class Keep(rltrain.Callback):
    """Keeps the learner, and the buffer's size, which is 0 once the run has closed it."""

    def on_iteration_end(self, run):
        (self.learner,) = run.learners.values()
        self.module, self.stored, self.config = self.learner.module, len(self.learner.buffer), run.config


def train(folder, overrides, *, env=None, callbacks=()):
    quick = "compile=false threads=1 logger=[] model.hidden=[32] algorithm.batch_size=32 eval.episodes=2"
    keep = Keep()
    keep.result = rltrain.train(f"{quick} hydra.run.dir={folder} {overrides}", env=env, callbacks=[keep, *callbacks])
    return keep
