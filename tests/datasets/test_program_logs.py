"""Logs as programs write them: several envs, printed values, compression, and columns that need pairing."""

import bz2
import csv
import gzip
import json
import lzma

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from datasets.logs import cells, flat, packed, stories, stories_of, take, write
from rltrain import UserError, read_dataset
from rltrain.datasets import dataset, table
from rltrain.spaces import Spaces
from rltrain_plugins.datasets import arrays, plain_csv, plain_json, rllib_json, spreadsheet

TOLD = stories(np.random.default_rng(2), 6)


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (dataset, arrays, spreadsheet, rllib_json, plain_json):
        monkeypatch.setattr(module, "BLOCK_BYTES", 700)
    monkeypatch.setattr(plain_csv, "BLOCK_BYTES", 2000)


def sheet(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def numbered(**columns):
    count = len(next(iter(columns.values())))
    return {"obs": np.arange(count), "actions": np.zeros(count), "rewards": np.ones(count)} | columns


def test_only_episode_terminals_end_an_episode_of_d3rlpy(tmp_path):
    path = write(tmp_path / "log.h5", numbered(terminals=[0, 0, 1, 1], episode_terminals=[0, 0, 0, 1]))
    episodes = read_dataset(path)
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([4], [True])
    assert read_dataset(path, ends="any").lengths.tolist() == [3, 1]


def test_a_termination_that_is_not_done_needs_a_setting(tmp_path):
    path = write(tmp_path / "log.npz", numbered(terminated=[0, 1, 0, 1], done=[0, 0, 0, 1]))
    with pytest.raises(UserError, match=r"row 1 .*dataset.ends=any.*dataset.ends=done"):
        read_dataset(path)
    assert [read_dataset(path, ends=ends).lengths.tolist() for ends in ("any", "done")] == [[2, 2], [4]]


def test_flags_on_first_rows(tmp_path):
    columns = numbered(rewards=[1, 2, 3, 10, 20], next_obs=[1, 2, 3, 4, 5])
    episodes = read_dataset(write(tmp_path / "a.npz", columns | {"episode_starts": [1, 0, 0, 1, 0]}))
    assert [story.rewards for story in stories_of(episodes)] == [[1, 2, 3], [10, 20]]
    assert episodes.terminated.tolist() == [True, False]
    with pytest.raises(UserError, match=r"dataset.columns.start=NAME"):
        read_dataset(path := write(tmp_path / "b.npz", columns | {"fresh": [1, 0, 0, 1, 0]}))
    assert read_dataset(path, columns={"start": "fresh"}).returns().tolist() == [6, 30]


def vector_log(marks):
    """Three envs in turn. An observation is 1000 times its env plus its tick, and env e ends every 5 + e ticks."""
    tick, env = np.divmod(np.arange(3 * 210), 3)
    step = tick % (5 + env)
    columns = {"episode": tick // (5 + env), "step": step, "done": step == 4 + env, "episode_starts": step == 0}
    return numbered(obs=1000 * env + tick, env_id=env) | {name: columns[name] for name in marks}


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
@pytest.mark.parametrize("marks", ["episode done", "done", "step done", "episode step done", "episode_starts"])
def test_each_env_keeps_its_episodes(tmp_path, small_blocks, suffix, marks):
    episodes = read_dataset(write(tmp_path / f"log{suffix}", vector_log(marks.split())))
    found = sorted(story.obs[:-1] if story.terminated else story.obs for story in stories_of(episodes))
    ticks = [(env, range(start, start + 5 + env)) for env in range(3) for start in range(0, 210, 5 + env)]
    assert found == [[1000 * env + tick for tick in span] for env, span in ticks]
    assert episodes.truncated.sum() == (3 if marks == "episode_starts" else 0)


def test_an_unknown_env_column_is_asked_for(tmp_path):
    columns = vector_log(["episode", "done"])
    columns["lane"] = columns.pop("env_id")
    with pytest.raises(UserError, match=r"dataset.columns.env=NAME"):
        read_dataset(path := write(tmp_path / "log.csv", columns))
    assert len(read_dataset(path, columns={"env": "lane"})) == 42 + 35 + 30


def test_a_pattern_gives_each_feature_one_place(tmp_path):
    sheet(tmp_path / "a.csv", ["s_x", "s_v", "n_v", "n_x", "action", "reward", "done"], [1, 2, 4, 3, 0, 0, 1])
    sheet(tmp_path / "b.csv", ["s_v", "s_x", "n_x", "n_v", "action", "reward", "done"], [2, 1, 3, 4, 0, 0, 1])
    columns = {"obs": "s_*", "next_obs": "n_*"}
    assert [story.obs for story in stories_of(read_dataset(tmp_path, columns=columns))] == [[[1, 2], [3, 4]]] * 2
    sheet(tmp_path / "c.csv", ["s_y", "s_x", "n_x", "n_y", "action", "reward", "done"], [2, 1, 3, 4, 0, 0, 1])
    with pytest.raises(UserError, match=r"c.csv: .*matches s_y, s_x here, but s_x, s_v"):
        read_dataset(tmp_path, columns=columns)


@pytest.mark.parametrize(
    "cell",
    [
        "(0.5, -2.0)",
        "[ 0.5 -2. ]",
        "[[ 0.5]\n [-2. ]]",
        "array([ 0.5, -2. ], dtype=float32)",
        "[np.float32(0.5), np.int64(-2)]",
        "(np.float64(0.5), np.float64(-2.0))",
        "(array([0.5]), array([-2.]))",
        "tensor([ 0.5000, -2.0000], device='cuda:0', grad_fn=<TanhBackward0>)",
    ],
)
def test_values_as_python_prints_them(tmp_path, cell):
    rows = [cell, "tensor(1)", "np.float32(0.25)", "np.False_"], [cell, "tensor(0)", "1.5", "np.True_"]
    (story,) = stories_of(read_dataset(sheet(tmp_path / "log.csv", ["obs", "action", "reward", "done"], *rows)))
    assert (story.obs[0], story.actions, story.rewards, story.terminated) == ([0.5, -2], [1, 0], [0.25, 1.5], True)


@pytest.mark.parametrize(
    ("cell", "message"), [("[0. 1. ... 8. 9.]", "tolist"), ("(1,5)", "dataset.decimal"), ("{'a': f(1)}", "not a dict")]
)
def test_printed_values_that_cannot_be_read(tmp_path, cell, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        read_dataset(sheet(tmp_path / "log.csv", ["obs", "action", "reward", "done"], [cell, 0, 0, 1]))


def test_a_printed_tuple_fits_a_tuple_space(tmp_path):
    path = sheet(tmp_path / "log.csv", ["obs", "action", "reward", "done"], [(14, 10, True), 0, 1, 1])
    (episode,) = read_dataset(path, spaces=Spaces(Tuple([Discrete(32), Discrete(11), Discrete(2)]), Discrete(2)))
    assert episode.get_observations(0) == (14, 10, 1)


BATTERY = Spaces(Dict(soc=Box(0, 1, (1,)), price=Box(0, 9, (2,)), hour=Discrete(24)), Discrete(2))
PLAIN = ["soc", "price_0", "price_1", "hour"]


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (PLAIN, None),
        ([f"obs.{name}" for name in PLAIN], None),
        (PLAIN, PLAIN),
        (["charge", "buy", "sell", "h"], {"hour": "h", "soc": "charge", "price": ["buy", "sell"]}),
    ],
)
def test_columns_form_a_dict(tmp_path, names, chosen):
    header = [*names, *(f"next_{name}" for name in names), "action", "reward", "done"]
    path = sheet(tmp_path / "log.csv", header, [0.5, 2, 3, 7, 0.25, 4, 5, 8, 0, 1, 1])
    obs = read_dataset(path, spaces=BATTERY, columns={"obs": chosen} if chosen else {}).columns["obs"]
    expected = {"soc": [[0.5], [0.25]], "price": [[2, 3], [4, 5]], "hour": [7, 8]}
    assert {key: values.tolist() for key, values in obs.items()} == expected


def test_a_cell_or_a_line_holds_a_dict(tmp_path):
    obs = {"soc": np.array([0.5], np.float32), "price": np.array([2.0, 3.0]), "hour": np.int64(7)}
    sheet(tmp_path / "a.csv", ["obs", "action", "reward", "done"], [obs, 0, 1, True])
    listed = {key: values.tolist() for key, values in obs.items()}
    (tmp_path / "b.jsonl").write_text(json.dumps({"obs": listed, "action": 0, "reward": 1, "done": True}))
    found = read_dataset(tmp_path, spaces=BATTERY).columns["obs"]
    assert {key: values.tolist() for key, values in found.items()} == {key: [v] * 4 for key, v in listed.items()}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json"])
@pytest.mark.parametrize(("ending", "opener"), [("", open), (".gz", gzip.open), (".bz2", bz2.open), (".xz", lzma.open)])
def test_steps_as_compressed_text(tmp_path, small_blocks, suffix, ending, opener):
    columns = flat(TOLD, without=())
    steps = [{name: v.tolist() for name, v in take(columns, row).items()} for row in range(len(columns["step"]))]
    lines = {".csv": map(",".join, cells(columns)), ".jsonl": map(json.dumps, steps), ".json": [json.dumps(steps)]}
    with opener(path := tmp_path / f"log{suffix}{ending}", "wt") as file:
        file.write("\n".join(lines[suffix]))
    assert stories_of(read_dataset(tmp_path)) == TOLD
    if ending:
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(UserError, match="cut off"):
            read_dataset(path)


@pytest.mark.parametrize(
    ("odd", "complaint"),
    [
        ('{"obs":{"at":[8,1]},"action":0,"reward":0.5,"done":false}', None),
        ('\n{"done":0,"note":[{}],"reward":0.5,"action":0,"obs":{"at":[8,1]}}', None),
        ('{"obs":{"at":[8]},"action":0,"reward":1,"done":false}', "line 9: 'obs/at' holds \\[8\\]"),
        ('{"obs":{"at":[8,null]},"action":0,"reward":1,"done":false}', "line 9: 'obs/at' holds \\[8, null"),
        ('{"obs":null,"action":0,"reward":1,"done":false}', "line 9: 'obs/at' holds null"),
        ('{"obs":{"at":[8,1]},"action":0,"reward":"1","done":false}', "line 9: 'reward' holds"),
        ('{"obs":{"at":[8,1]},"action":0,"reward":1,"done":false}' * 2, "line 9 is cut off or is not JSON"),
    ],
)
def test_a_line_unlike_the_first_is_read_or_named_in_any_block(tmp_path, monkeypatch, odd, complaint):
    monkeypatch.setattr(plain_json, "BLOCK_BYTES", 150)
    lines = [json.dumps({"obs": {"at": [i, 1]}, "action": 0, "reward": 1, "done": i == 11}) for i in range(12)]
    (path := tmp_path / "log.jsonl").write_text("\n".join([*lines[:8], odd, *lines[9:]]))
    if complaint:
        with pytest.raises(UserError, match=complaint):
            read_dataset(path)
    else:
        episodes = read_dataset(path)
        assert episodes.columns["obs"]["at"][:12].tolist() == [[i, 1] for i in range(12)]
        assert episodes.returns().tolist() == [11.5]


def test_a_step_that_lacks_a_value_is_named(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"obs":1,"action":0,"reward":1,"done":0}\n{"obs":1,"action":0,"done":1}')
    with pytest.raises(UserError, match="line 2: 'reward' holds null"):
        read_dataset(tmp_path / "log.jsonl")


@pytest.mark.parametrize("name", ["log.npz", "log.parquet", "log.csv.gz", "log.json"])
def test_unpacking_has_a_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table, "_ALWAYS_UNPACKED", 1000)
    path, columns = tmp_path / name, numbered(obs=np.zeros((50, 2000)), done=np.ones(50))
    if name == "log.csv.gz":
        path.write_bytes(gzip.compress("\n".join(map(",".join, cells(columns))).encode()))
    elif name == "log.json":
        path.write_text(json.dumps({key: packed(values) for key, values in columns.items()}))
    else:
        write(path, columns)
    with pytest.raises(UserError, match=r"unpacks to more than .*dataset.max_expansion=null"):
        read_dataset(path, max_expansion=20)
    assert read_dataset(path, max_expansion=None).steps == 50


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_last_observation_may_leave_the_space(tmp_path, dtype):
    spaces = Spaces(Box(0, 1, (1,), dtype), Discrete(1))
    path = write(tmp_path / "a.npz", numbered(obs=[0, 1], next_obs=[1, 2], done=[0, 1]))
    assert read_dataset(path, spaces=spaces).columns["obs"].ravel().tolist() == [0, 1, 2]
    path = write(tmp_path / "b.npz", numbered(obs=[0, 1, 2], terminals=[0, 0, 0], timeouts=[0, 0, 1]))
    assert read_dataset(path, spaces=spaces).columns["obs"].ravel().tolist() == [0, 1, 2]


def test_a_choice_may_leave_the_space_at_a_termination(tmp_path):
    spaces, columns = Spaces(Discrete(2), Discrete(1)), numbered(obs=[0, 1], next_obs=[1, 2])
    path = write(tmp_path / "a.npz", columns | {"terminals": [0, 1], "timeouts": [0, 0]})
    assert read_dataset(path, spaces=spaces).columns["obs"].tolist() == [0, 1, 1]
    with pytest.raises(UserError, match=r"holds 2, which is outside the space Discrete"):
        read_dataset(write(path, columns | {"terminals": [0, 0], "timeouts": [0, 1]}), spaces=spaces)
