"""n-step returns and joined chunks, against values worked by hand."""

import pytest
import torch

from built_ins.buffers.replay_cases import Chunk, by_index, counting, episode, pack
from rltrain import BatchSpec, SingleAgentEpisode, View
from rltrain_plugins.buffers import UniformBuffer
from rltrain_plugins.buffers.uniform import UniformConfig


def whole(capacity=10, **settings):
    """A buffer whose every batch holds each of its steps once."""
    return UniformBuffer(capacity=capacity, batch_size=capacity, replacement=False, gamma=0.9, **settings)


@pytest.mark.parametrize(("end", "expected"), [("truncated", [13.33, 13.7, 13]), ("terminated", [6.04, 5.6, 4])])
def test_a_return_is_shorter_at_the_end_of_an_episode(end, expected):
    buffer = whole(n_step=3)
    buffer.add(episode(3, [1, 2, 4], end=end))
    buffer.add(episode(2, [100, 100], id=1))
    batch = buffer.sample()
    batch["target"] = batch["rewards"] + batch["discounts"] * 10
    assert [by_index(batch, "target")[i] for i in range(3)] == pytest.approx(expected)
    assert [by_index(batch, "next_obs")[i] for i in range(3)] == [4, 4, 4]


def test_a_return_stops_at_the_newest_step_and_grows_when_the_episode_goes_on():
    buffer, columns = whole(capacity=4, n_step=3), counting(7)
    for t in range(6):
        buffer.add(pack(Chunk(columns, t, t + 1)))
    batch = buffer.sample()
    assert (by_index(batch, "rewards")[4], by_index(batch, "discounts")[4]) == pytest.approx((10.4, 0.81))
    buffer.add(pack(Chunk(columns, 6, 7)))
    assert by_index(buffer.sample(), "rewards")[4] == pytest.approx(10.4 + 0.81 * 7)


def test_a_chunk_joins_only_the_same_episode_agent_and_time():
    buffer, columns = whole(n_step=2), counting(5)
    buffer.add(pack(Chunk(columns, 0, 1, "a", "x"), Chunk(columns, 0, 1, "b", "x", end="truncated")))
    strangers = [(1, "a", "y"), (2, "a", "x"), (1, "b", "x"), (1, "c", "x")]
    buffer.add(pack(*[Chunk(columns, t, t + 1, id, agent) for t, id, agent in strangers]))
    assert list(by_index(buffer.sample(), "discounts").values()) == pytest.approx([0.9] * 6)


def test_a_chunk_without_steps_can_bring_the_termination():
    buffer, columns = whole(), counting(1)
    buffer.add(pack(Chunk(columns, 0, 1)))
    buffer.add(pack(Chunk(columns, 1, 1, end="terminated")))
    assert buffer.sample()["discounts"].tolist() == [0]


def test_a_single_episode_gives_the_default_entries():
    buffer = UniformBuffer(capacity=10, batch_size=2)
    buffer.add(SingleAgentEpisode(observations=[[0.0], [1.0]], actions=[3], rewards=[2.0], len_lookback_buffer=0))
    batch = buffer.sample()
    assert {name: tensor.tolist() for name, tensor in batch.items() if name != "discounts"} == {
        "obs": [[0], [0]],
        "next_obs": [[1], [1]],
        "actions": [3, 3],
        "rewards": [2, 2],
        "weights": [1, 1],
        "index": [0, 0],
    }
    assert {batch[name].dtype for name in ("rewards", "discounts", "weights")} == {torch.float32}


def test_a_config_and_a_spec_make_a_buffer():
    spec = BatchSpec(batch_size=5, gamma=0.5, views={"frames": View("obs", "-1:0")})
    buffer = UniformBuffer.from_config(UniformConfig(capacity=2, n_step=2, replacement=False), spec)
    buffer.add(episode(3))
    batch = buffer.sample()
    assert by_index(batch, "rewards") == {1: 3.5, 2: 3}
    assert by_index(batch, "frames") == {1: [1, 2], 2: [2, 3]}


def test_later_calls_leave_a_batch_alone():
    buffer = whole(capacity=3)
    buffer.add(episode(3))
    batch = buffer.sample()
    before = {name: tensor.tolist() for name, tensor in batch.items()}
    buffer.add(episode(9, id=1))
    for tensor in buffer.sample().values():
        tensor.zero_()
    assert {name: tensor.tolist() for name, tensor in batch.items()} == before
    assert buffer.sample()["weights"].tolist() == [1, 1, 1]
