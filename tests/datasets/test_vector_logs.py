"""Random logs of several envs come back as the episodes that they were made from, wherever blocks cut them."""

import csv

import gymnasium as gym
import numpy as np
import pytest

from datasets.logs import Story, flat, stories, stories_of, take, write
from rltrain import UserError, read_dataset
from rltrain.datasets import dataset
from rltrain_plugins.datasets import arrays, parquet, plain_csv, rllib_json, spreadsheet


@pytest.fixture
def rng(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(200, 2000))
    for module in (dataset, arrays, parquet, spreadsheet, rllib_json):
        monkeypatch.setattr(module, "BLOCK_BYTES", size)
    monkeypatch.setattr(plain_csv, "BLOCK_BYTES", size + 2000)
    return rng


def interleaved(rng, by_env, *, resets=False):
    """Each env counts its own episodes, and the envs take turns at random."""
    parts = []
    for env, told in enumerate(by_env):
        part = flat(told, without=())
        part |= {"env_id": np.full(len(part["step"]), env), "episode_starts": part["step"] == 0}
        if resets:
            rows = np.repeat(np.arange(len(part["step"])), 1 + (part["terminals"] | part["timeouts"]))
            part, repeated = take(part, rows), np.diff(rows, prepend=-1) == 0
            for name in ("rewards", "terminals", "timeouts", "episode_starts"):
                part[name][repeated] = 0
        parts.append(part)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return take(columns, np.argsort(np.argsort(rng.permutation(columns["env_id"]), kind="stable")))


def unordered(told):
    return sorted(told, key=lambda story: story.obs)


def without_final_observation(story):
    if story.terminated:
        return Story([*story.obs[:-1], story.obs[-2]], story.actions, story.rewards, True)
    return Story(story.obs[:-1], story.actions[:-1], story.rewards[:-1], False)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.one_in(2)
def test_any_set_of_marks_gives_each_env_its_episodes(tmp_path, rng, seed):
    by_env = [stories(rng, rng.integers(1, 8), longest=20) for _ in range(rng.integers(2, 6))]
    resets = seed % 3 == 0
    columns = interleaved(rng, by_env, resets=resets)
    for name in ("episode", "step", "next_observations", "episode_starts"):
        if rng.random() < 0.5:
            del columns[name]
    path = write(tmp_path / f"log{['.npz', '.csv', '.parquet', '.h5'][seed % 4]}", columns)
    told = [story for own in by_env for story in own]
    if "next_observations" not in columns:
        told = [story for story in map(without_final_observation, told) if story.rewards]
    assert unordered(stories_of(read_dataset(path, reset_rows=resets or None))) == unordered(told)


@pytest.mark.parametrize("seed", range(10))
def test_flags_on_first_rows_alone_end_the_row_before(tmp_path, rng):
    by_env = [stories(rng, 5, longest=20) for _ in range(3)]
    columns = interleaved(rng, by_env)
    kept = {name: columns[name] for name in ("observations", "next_observations", "actions", "rewards", "env_id")}
    path = write(tmp_path / "log.npz", kept | {"episode_starts": columns["episode_starts"]})
    told = [Story(s.obs, s.actions, s.rewards, s is not own[-1]) for own in by_env for s in own]
    assert unordered(stories_of(read_dataset(path))) == unordered(told)


def test_the_resets_of_a_gymnasium_vector_env_are_asked_about(tmp_path):
    envs = gym.make_vec("CartPole-v1", 3, "sync", wrappers=[gym.wrappers.RecordEpisodeStatistics])
    (obs, _), lengths = envs.reset(seed=0), []
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["env_id", "obs", "action", "reward", "terminated", "truncated"])
        for _ in range(60):
            following, *results, infos = envs.step(actions := np.ones(3, int))
            log.writerows(zip(range(3), obs, actions, *results, strict=True))
            obs = following
            lengths += infos["episode"]["l"][infos["_episode"]].tolist() if infos else []
    with pytest.raises(UserError, match=r"dataset.reset_rows=true.*false"):
        read_dataset(path)
    episodes = read_dataset(path, reset_rows=True)
    assert sorted(episodes.lengths[episodes.terminated]) == sorted(lengths) and len(lengths) > 10
    assert all(abs(episode.get_observations(0)).max() <= 0.05 for episode in episodes)  # as CartPole starts
    episodes = read_dataset(path, reset_rows=False)
    assert episodes.lengths[episodes.terminated].sum() == sum(lengths) + len(lengths) - 3


def test_sparse_rewards_are_not_taken_for_resets_nor_rewarded_steps_left_out(tmp_path):
    done = np.arange(200) // 2 % 10 == 9
    columns = {"env_id": np.arange(200) % 2, "obs": np.arange(200), "actions": np.zeros(200), "done": done}
    assert read_dataset(write(tmp_path / "a.npz", columns | {"rewards": done * 1.0})).lengths.tolist() == [10] * 20
    with pytest.raises(UserError, match=r"row 20 .*no reset"):
        read_dataset(write(tmp_path / "b.npz", columns | {"rewards": np.ones(200)}), reset_rows=True)
