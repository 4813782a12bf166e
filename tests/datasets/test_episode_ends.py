import os
from pathlib import Path

import numpy as np
import pytest

from datasets.logs import Story, flat, stories, stories_of, take, write
from rltrain import UserError, read_dataset
from rltrain.datasets import dataset
from rltrain_plugins.datasets import arrays, parquet, spreadsheet

FORMATS = [".npz", ".h5", ".parquet", ".csv", ".json"]


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (dataset, arrays, parquet, spreadsheet):
        monkeypatch.setattr(module, "BLOCK_BYTES", 700)


def read(tmp_path, columns, /, **settings):
    count = len(columns["observations"])
    columns = {"actions": np.arange(count), "rewards": np.arange(1.0, count + 1)} | columns
    return read_dataset(write(tmp_path / "log.npz", columns), **settings)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.one_in(3)
def test_episodes_come_back_however_blocks_and_files_cut_them(tmp_path, small_blocks, suffix, seed):
    rng = np.random.default_rng(seed)
    told = stories(rng, 30, longest=40)
    columns = flat(told, without=[["episode", "step"], ["step"], ["episode"]][seed % 3])
    count = len(columns["rewards"])
    for i, rows in enumerate(np.split(np.arange(count), np.sort(rng.choice(count - 1, 2, replace=False) + 1))):
        write(tmp_path / f"part-{9 + i}{suffix}", take(columns, rows))
    assert stories_of(read_dataset(tmp_path if seed % 2 else tmp_path / f"*{suffix}")) == told


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("order", ["interleaved", "shuffled", "reversed"])
def test_rows_may_come_in_any_order(tmp_path, small_blocks, suffix, order):
    rng = np.random.default_rng(0)
    told = stories(rng, 40, longest=30)
    columns = flat(told, without=())
    times = columns["step"] + 4 * columns["episode"]
    rows = {"interleaved": np.argsort(times), "shuffled": rng.permutation(len(times))}.get(order, slice(None, None, -1))
    columns["episode"] = np.array([f"run {number}" for number in columns["episode"]])
    if order == "interleaved":
        del columns["step"]
    found = stories_of(read_dataset(write(tmp_path / f"log{suffix}", take(columns, rows))))
    assert sorted(found, key=lambda story: story.obs) == sorted(told, key=lambda story: story.obs)


def test_a_timeout_without_next_observations_is_neither_paired_nor_terminal(tmp_path, caplog):
    columns = {"observations": [0, 1, 2, 10, 11], "timeouts": [0, 0, 1, 0, 0], "terminals": [0, 0, 0, 0, 1]}
    assert stories_of(read(tmp_path, columns)) == [
        Story([0, 1, 2], [0, 1], [1, 2], False),
        Story([10, 11, 11], [3, 4], [4, 5], True),
    ]
    assert "therefore not used: 1." in caplog.text


def test_episodes_of_one_step(tmp_path):
    episodes = read(tmp_path, {"observations": [5, 6, 7, 8], "terminals": [1, 1, 0, 1]})
    assert (episodes.lengths.tolist(), episodes.returns().tolist(), episodes.steps) == ([1, 1, 2], [1, 2, 7], 4)


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        ({"terminals": [0, 0, 0, 1], "episode_terminals": [0, 1, 0, 1]}, [False, True]),
        ({"dones": [0, 1, 0, 1], "timeouts": [0, 1, 0, 0]}, [False, True]),
        ({"terminated": [0, 1, 0, 0], "truncated": [0, 1, 0, 1]}, [True, False]),
        ({"episode": [4, 4, 2, 2]}, [False, False]),
    ],
)
def test_each_pair_of_flags_tells_the_ends_apart(tmp_path, flags, terminated):
    episodes = read(tmp_path, {"observations": [0, 1, 2, 3], "next_observations": [1, 2, 3, 4]} | flags)
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([2, 2], terminated)


def test_a_single_flag_is_read_with_the_time_limit(tmp_path, caplog):
    obs = np.arange(8)
    columns = {"observations": obs, "next_observations": obs + 1, "dones": [0, 0, 1, 0, 1, 0, 0, 1]}
    assert read(tmp_path, columns).terminated.all()
    assert "dataset.time_limit=3" in caplog.text
    assert read(tmp_path, columns, time_limit=3).terminated.tolist() == [False, True, False]
    assert "the 2 episodes of 3 steps hit the time limit" in caplog.text


def test_unmarked_time_limits_are_counted_from_each_episodes_start(tmp_path, small_blocks):
    terminals = np.zeros(100, bool)
    terminals[3] = True
    episodes = read(tmp_path, {"observations": np.arange(100), "terminals": terminals}, time_limit=32)
    spans = [(story.obs[0], story.obs[-1], story.terminated) for story in stories_of(episodes)]
    assert spans == [(0, 3, True), (4, 35, False), (36, 67, False), (68, 99, False)]


def test_a_jump_in_the_observations_ends_an_episode(tmp_path, caplog):
    columns = {"observations": [0, 1, 10], "next_observations": [1, 2, 11], "terminals": [0, 0, 0]}
    assert [story.obs for story in stories_of(read(tmp_path, columns))] == [[0, 1, 2], [10, 11]]
    assert "without an end flag are taken as truncated: 2" in caplog.text


def test_next_observations_that_show_the_reset_are_pointed_out(tmp_path, caplog):
    obs = np.array([0.0, 1, 10, 11])
    read(tmp_path, {"observations": obs, "next_obs": np.roll(obs, -1), "terminals": [0] * 4, "timeouts": [0, 1, 0, 1]})
    assert "dataset.columns.next_obs=null" in caplog.text


def test_files_are_not_joined_without_evidence(tmp_path):
    for name, obs in ("a", [0, 1, 2]), ("b", [10, 11]):
        zeros = np.zeros(len(obs))
        write(tmp_path / f"{name}.npz", {"obs": obs, "actions": zeros, "rewards": zeros, "episode": zeros})
    assert [story.obs for story in stories_of(read_dataset(tmp_path))] == [[0, 1, 2], [10, 11]]


@pytest.mark.parametrize("steps", [[0, 1, 3], [0, 1, 1]])
def test_a_missing_or_repeated_step_is_named(tmp_path, steps):
    columns = {"observations": [0, 1, 2], "episode": [0, 0, 0], "step": steps}
    with pytest.raises(UserError, match=rf"log.npz, row 2 .*step {steps[2]} follows step 1"):
        read(tmp_path, columns)
    assert read(tmp_path, columns, columns={"step": None}).steps == 2


@pytest.mark.skipif("RLTRAIN_TEST_DATA" not in os.environ, reason="needs the public files")
@pytest.mark.parametrize(
    ("name", "time_limit", "expected"),
    [
        ("rllib/cartpole_small.json", None, (3, 102, 34.0, 3)),
        ("rllib/cartpole_large.json", 200, (21, 4137, 197.0, 1)),
        ("imitation/pendulum_expert.npz", None, (56, 11200, -189.4005, 0)),
        ("imitation/cartpole_expert.npz", None, (57, 26964, 473.0526, 42)),
    ],
)
def test_public_files(name, time_limit, expected):
    episodes = read_dataset(Path(os.environ["RLTRAIN_TEST_DATA"], name), time_limit=time_limit)
    found = len(episodes), episodes.steps, episodes.returns().mean(), episodes.terminated.sum()
    assert found == pytest.approx(expected, abs=1e-4)
