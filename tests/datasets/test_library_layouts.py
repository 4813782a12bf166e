"""The layouts of RLlib, d3rlpy and Minari. benchmarks/real_datasets.py reads files from the first two themselves."""

import json

import minari
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from datasets.logs import flat, packed, stories, stories_of, write
from rltrain import UserError, read_dataset
from rltrain.config.dataset import DatasetConfig
from rltrain.datasets import Dataset, dataset
from rltrain.spaces import Spaces

TOLD = [story for story in stories(np.random.default_rng(3), 12) if len(story.rewards) > 2]


def rllib_state(id_, story, start, stop):
    def buffer(values, extra=0):
        lookback = min(start, 1)
        return {"data": values[start - lookback : stop + extra], "lookback": lookback, "finalized": False}

    def encoded(value):
        shape = {b"kind": b"", b"shape": value.shape} if value.ndim else {}
        return {b"nd": bool(shape), b"type": value.dtype.str, b"data": value.tobytes(), **shape}

    ends = stop == len(story.rewards)
    state = {
        "id_": str(id_),
        "observations": buffer(list(np.array(story.obs)), 1),
        "actions": buffer(list(np.array(story.actions, np.int32))),
        "rewards": buffer(story.rewards),
        "infos": {"data": [{1: "never read"}]},
        "is_terminated": np.bool_(ends and story.terminated),
        "is_truncated": ends and not story.terminated,
    }
    return msgpack.packb(state, default=encoded)


def test_rllib_episodes_are_joined_from_their_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 100)
    for file in range(3):
        items = [rllib_state(i, s, file, file + 1 if file < 2 else len(s.rewards)) for i, s in enumerate(TOLD)]
        pq.write_table(pa.table({"item": items}), tmp_path / f"{file}.parquet")
    assert stories_of(read_dataset(tmp_path)) == TOLD


def test_rllib_episodes_are_not_unpickled(tmp_path):
    state = msgpack.unpackb(rllib_state(0, TOLD[0], 0, 1), strict_map_key=False)
    state["actions"]["data"] = [{b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": b"N."}]
    for item, message in (msgpack.packb(state), "could run code"), (b"text", "damaged"):
        pq.write_table(pa.table({"item": [item]}), tmp_path / "log.parquet")
        with pytest.raises(UserError, match=message):
            read_dataset(tmp_path)


@pytest.mark.parametrize("protocols", [[5], [4], [4, 5]])
def test_rllib_columns_hold_a_packed_array_in_each_cell(tmp_path, protocols):
    columns = flat(TOLD, without=("step",))
    columns |= {"eps_id": columns.pop("episode").astype(str), "agent_id": np.full(len(columns["rewards"]), None)}
    for name, old in ("obs", "observations"), ("new_obs", "next_observations"):
        columns[name] = np.array([packed(row, protocols[i % len(protocols)]) for i, row in enumerate(columns.pop(old))])
    assert stories_of(read_dataset(write(tmp_path / "log.parquet", columns))) == TOLD


def test_the_units_of_rllibs_actions_are_asked_for(tmp_path):
    batch = {"obs": [[0], [1]], "actions": [[0.9], [-1.5]], "rewards": [0, 0], "dones": [0, 1]}
    (path := tmp_path / "log.json").write_text(json.dumps({"type": "SampleBatch", **batch}))

    def actions(bounds=None, **settings):
        spaces = bounds and Spaces(Box(0, 1, (1,)), Box(*bounds, (1,)))
        return read_dataset(path, spaces=spaces, **settings).columns["actions"][:2, 0].tolist()

    for bounds in (-2, 2), None:
        with pytest.raises(UserError, match=r"action_units=normalized .*action_units=env"):
            actions(bounds)
    with pytest.raises(UserError, match=r"env.id or dataset.action_bounds"):
        actions(action_units="normalized")
    assert actions((-2, 2), action_units="normalized") == pytest.approx([1.8, -2])
    assert actions(action_bounds=[0, 10], action_units="normalized") == pytest.approx([9.5, 0])
    assert actions((-2, 2), action_units="env") == pytest.approx([0.9, -1.5])
    assert actions((-1, 1)) == pytest.approx([0.9, -1])


@pytest.mark.parametrize("entries", [[""], ["_0", "_1"]])
def test_the_episodes_of_d3rlpy_2(tmp_path, entries):
    arrays = {"columns": np.array([b"observations", b"actions", b"rewards", b"terminated"]), "num_episodes": 12}
    for i in range(12):
        arrays |= {f"observations_{i}{entry}": np.full((3, 2), i + j) for j, entry in enumerate(entries)}
        arrays |= {f"actions_{i}": np.ones((3, 1), int), f"rewards_{i}": np.full((3, 1), i), f"terminated_{i}": i < 11}
    episodes = read_dataset(write(tmp_path / "log.h5", arrays))
    assert episodes.returns().tolist() == [*range(0, 33, 3), 22]
    assert episodes.terminated.tolist() == [True] * 11 + [False]
    assert np.ravel(episodes[5].get_observations(0)).tolist() == [5, 5, 6, 6][: 2 * len(entries)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_entries_can_be_chosen_and_text_is_left_out(tmp_path, monkeypatch, caplog, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    obs = {"x": np.array([[1.0], [2.0]], np.float32), "side": np.array([0, 1]), "mission": ["go", "go"]}
    buffer = minari.data_collector.EpisodeBuffer(
        observations=obs, actions=np.array([1]), rewards=[3.0], terminations=[True], truncations=[False]
    )
    spaces = {"observation_space": Dict(x=Box(0, 9, (1,)), side=Discrete(2), mission=Text(9))}
    minari.create_dataset_from_buffers("log-v0", [buffer], data_format=data_format, action_space=Discrete(4), **spaces)

    def read(**settings):
        return read_dataset("log-v0", **settings).columns["obs"]

    assert {key: values.tolist() for key, values in read().items()} == {"x": [[1], [2]], "side": [0, 1]}
    assert "observations/mission" in caplog.text
    assert read(columns={"obs": "observations/x"}).tolist() == [[1], [2]]
    assert read(columns={"obs": ["observations/side", "observations/x"]}).tolist() == [[0, 1], [1, 2]]
    assert list(read(spaces=Spaces(Dict(x=Box(0, 9, (1,))), Discrete(4)))) == ["x"]
    assert Dataset(DatasetConfig(path="log-v0", columns={"obs": "observations/x"})).spaces.action == Discrete(4)
