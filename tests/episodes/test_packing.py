"""Round trips between episode objects and the columnar layout."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from episodes.support import add_counting_step, chunk_summary, counting_episode, game_summary, plain
from rltrain import Episodes, MultiAgentEpisode, SingleAgentEpisode, View


@pytest.fixture
def chunks():
    with_lookback = counting_episode(5, id_=2, truncated=True).slice(slice(3, None), len_lookback_buffer=2)
    return [counting_episode(0, id_=0), counting_episode(3, id_=1, terminated=True), with_lookback]


def summaries(episodes):
    return [(episode.id_, chunk_summary(episode), plain(episode.get_actions(slice(-9, None)))) for episode in episodes]


def as_a_runner_fills_it():
    """Two chunks with tree columns and junk in the padding; the second has one step of lookback."""
    rows = np.arange(6, dtype=np.float32)
    return Episodes(
        columns={
            "obs": {"x": np.stack([rows, -rows], axis=1)},
            "actions": (np.arange(6), rows),
            "rewards": rows + 1,
            "logp": -rows,
            "infos.mask": np.ones((6, 2), bool),
        },
        offsets=np.array([0, 3, 6]),
        lookback=np.array([0, 1]),
        ids=np.array([7, 8]),
        t_started=np.array([0, 4]),
        terminated=np.array([True, False]),
        truncated=np.array([False, False]),
    )


def test_packing_and_iterating_give_back_the_chunks(chunks):
    episodes = Episodes.from_episodes(chunks, policy="red")
    assert summaries(episodes) == summaries(chunks)
    assert (episodes.offsets.tolist(), episodes.ids.dtype, episodes.policy) == ([0, 1, 5, 10], np.int64, "red")
    assert episodes.returns().tolist() == [chunk.get_return() for chunk in chunks]
    assert episodes.view(View("actions", -1)).tolist() == [0, 10, 11, 12, 13]


def test_a_view_shares_the_columns_until_it_changes():
    episodes = as_a_runner_fills_it()
    view = episodes[-1]
    assert (view.id_, view.t_started, len(view), view.get_return(), view.get_infos()) == (8, 4, 1, 5, [{}, {}])
    assert np.shares_memory(view.get_observations()["x"], episodes.columns["obs"]["x"])
    assert view.get_rewards([-3, -2, -1, 1], fill=0).tolist() == [0, 4, 5, 0]

    observation, infos = {"x": np.zeros(2, np.float32)}, {"mask": [True, False]}
    view.add_env_step(observation, (9, 0.5), 2, infos, extra_model_outputs={"logp": 0.0})
    assert plain(view.get_actions()) == [[4, 9], [4, 0.5]]
    assert Episodes.from_episodes([view]).columns["infos.mask"][-2:].tolist() == [[True, True], [True, False]]
    assert plain(episodes.columns) == plain(as_a_runner_fills_it().columns)


def test_repacking_keeps_columns_and_dtypes():
    original = as_a_runner_fills_it()
    repacked = Episodes.from_episodes(original)
    assert repacked.columns.keys() == original.columns.keys()
    assert repacked.columns["rewards"].dtype == repacked.columns["obs"]["x"].dtype == np.float32
    for name in original.columns:
        assert plain(repacked.view(View(name, "-1:1"))) == plain(original.view(View(name, "-1:1")))


def test_observation_aligned_columns_are_no_model_outputs():
    with pytest.raises(ValueError, match="cannot name an extra model output"):
        as_a_runner_fills_it()[0].get_extra_model_outputs("infos.mask")


def test_concatenate_joins_unlike_ids_and_missing_infos(chunks):
    data = {"observations": [0, 1], "actions": [3], "rewards": [1], "extra_model_outputs": {"logp": [0]}}
    chunks.append(SingleAgentEpisode("named", **data, len_lookback_buffer=0))
    parts = [Episodes.from_episodes(group) for group in (chunks[:1], [], chunks[1:3], chunks[3:])]
    assert "infos" not in parts[-1].columns
    assert summaries(Episodes.concatenate(parts)) == summaries(chunks)
    assert len(Episodes.concatenate([])) == 0


@pytest.mark.parametrize(
    ("selector", "kept"), [([2, 0, -1], [2, 0, 2]), ([False, True, True], [1, 2]), (slice(1), [0]), ([], [])]
)
def test_select(chunks, selector, kept):
    assert summaries(Episodes.from_episodes(chunks).select(selector)) == summaries(chunks[index] for index in kept)


def test_a_view_without_steps_can_be_played_on():
    view = Episodes.from_episodes([counting_episode(0)])[0]
    add_counting_step(view)
    assert chunk_summary(view) == chunk_summary(counting_episode(1))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (SingleAgentEpisode(), "not reset"),
        (SingleAgentEpisode(observations=[np.zeros(3)]), r"'obs' have shape \[\] in one episode and \[3\]"),
        (SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[0]), "Only some .* 'logp'"),
    ],
)
def test_episodes_that_cannot_share_a_layout(other, message):
    with pytest.raises(ValueError, match=message):
        Episodes.from_episodes([counting_episode(1), other])


def test_other_misuse(chunks):
    episodes = Episodes.from_episodes(chunks)
    with pytest.raises(IndexError, match="there are 3 chunks"):
        episodes[3]
    with pytest.raises(ValueError, match="one policy"):
        Episodes.concatenate([episodes, replace(episodes, policy="red")])
    with pytest.raises(ValueError, match="single-agent"):
        episodes.games()


def test_a_packed_game_loses_nothing(scripts):
    for script in scripts:
        start, stop, lookback = script.stretch()
        chunk = script.play().slice(slice(start, stop), len_lookback_buffer=lookback)
        (game,) = pickle.loads(pickle.dumps(Episodes.from_episodes([chunk]))).games()
        assert game_summary(game) == script.summary(start, stop, lookback)
        assert plain(game.get_rewards(slice(-99, None))) == chunk.get_rewards(slice(-99, None))
        middle = (start + stop) // 2
        assert game_summary(game[middle - start :]) == script.summary(middle, stop, lookback)
        assert game_summary(script.play_on(game)) == script.summary(start, None, lookback)


def packed_by_policy(script):
    """The game in fragments, each packed as one `Episodes` for the first agent and one for the others."""
    game, groups = script.play(), (script.agents[:1], script.agents[1:])
    return [Episodes.from_episodes([game[a:b]], agents=group) for a, b in script.partition() for group in groups]


def test_games_are_joined_across_policies_and_fragments(scripts):
    for script in scripts:
        (game,) = MultiAgentEpisode.from_chunks(reversed(packed_by_policy(script)))
        assert game_summary(game) == script.summary()


@pytest.mark.one_in(2)
def test_games_from_closed_steps_alone(scripts):
    for script in scripts:
        (game,) = MultiAgentEpisode.from_chunks(replace(part, game_notes=None) for part in packed_by_policy(script))
        summary, expected = game_summary(game), script.summary()
        assert summary["chunks"] == expected["chunks"]
        assert summary["env_time"]["obs"] == expected["env_time"]["obs"][: game.env_t + 1]
        assert game.is_done == any(script.flags)
        for k in range(len(game) + 1):
            joined = game[:k]
            assert joined.get_return(include_hanging_rewards=True) == script.summary(0, k)["returns"][0]
            joined.concat_episode(game[k:])
            assert game_summary(joined) == summary


def test_a_fragment_of_closed_steps_is_viewed_in_place():
    episodes = Episodes(
        columns={
            "obs": np.arange(7),
            "actions": np.arange(7) + 10,
            "rewards": np.ones(7),
            "env_t": np.array([4, 6, 0, 1, 3, 5, 7]),
        },
        offsets=np.array([0, 2, 4, 7]),
        lookback=np.zeros(3, int),
        ids=np.array([1, 2, 1]),
        t_started=np.array([2, 0, 1]),
        terminated=np.array([False, True, False]),
        truncated=np.zeros(3, bool),
        agents=np.array(["x", "x", "o"]),
    )
    running, finished = episodes.games()
    assert (running.env_t_started, running.env_t, running.is_done, finished.is_terminated) == (4, 7, False, True)
    assert running.get_actions(return_list=True) == [{"x": 10}, {"o": 15}, {}]
    assert np.shares_memory(running.agent_episodes["o"].get_observations(), episodes.columns["obs"])
    assert [episode.agent_id for episode in Episodes.from_episodes(episodes)] == ["x", "x", "o"]
    with pytest.raises(ValueError, match="last action of agent 'x' is unknown"):
        running.add_env_step({"x": 0}, {"o": 0}, {})
