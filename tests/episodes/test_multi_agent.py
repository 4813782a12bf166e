import numpy as np
import pytest
from gymnasium.spaces import Box

from episodes.support import game_summary
from rltrain import MultiAgentEpisode, SingleAgentEpisode

END = {"__all__": True}


def started(*agents, id_="game", **spaces):
    game = MultiAgentEpisode(id_, **spaces)
    game.add_env_reset(observations=dict.fromkeys(agents, 0))
    return game


def test_the_loser_gets_its_reward_without_another_turn():
    game = started("x")
    game.add_env_step({"o": 1}, {"x": 4}, {})
    game.add_env_step({"x": 2}, {"o": 0}, {})
    game.add_env_step({}, {"x": 8}, {"x": 1, "o": -1}, terminateds=END)
    assert game.get_rewards(env_steps=False) == {"x": [0, 1], "o": [-1]}
    assert game.get_observations(env_steps=False) == {"x": [0, 2, 2], "o": [1, 1]}
    assert game.get_terminateds() == {"x": True, "o": True, "__all__": True}


def test_rewards_between_turns_add_up():
    game = started("a")
    game.add_env_step({"b": 1}, {"a": 0}, {"a": 1})
    game.add_env_step({"c": 2}, {"b": 0}, {"a": 2})
    assert (game.get_return(), game.get_return(include_hanging_rewards=True)) == (0, 3)
    game.add_env_step({"a": 3}, {"c": 0}, {"a": 3})
    assert game.agent_episodes["a"].get_rewards() == [6]
    assert game.agent_episodes["a"].get_observations() == [0, 3]


def test_joining_and_leaving():
    game = started("a")
    for t in range(1, 6):
        observations = {"a": t} | ({"b": t} if t in (2, 3, 4) else {}) | ({"c": t} if t == 3 else {})
        actions = dict.fromkeys(game.get_agents_to_act(), 0)
        game.add_env_step(observations, actions, {}, terminateds={"b": t >= 4, "c": t == 3})
    assert {agent: len(episode) for agent, episode in game.agent_episodes.items()} == {"a": 5, "b": 2}
    assert (game.env_steps(), game.agent_steps(), game.is_done) == (5, 7, False)


def test_truncating_every_agent_ends_the_game_and_keeps_the_final_observations():
    game = started("a", "b")
    for t in (1, 2, 3):
        both = {"a": t, "b": t}
        game.add_env_step(both, both, both, truncateds=dict.fromkeys(both, t == 3))
    assert (game.is_truncated, game.is_terminated) == (True, False)
    for episode in game.agent_episodes.values():
        assert (episode.get_rewards(), episode.get_observations(-1), episode.is_truncated) == ([1, 2, 3], 3, True)


def test_an_exit_before_the_chunk_still_counts():
    game = started("a", "b")
    game.add_env_step({"b": 1}, {"a": 0, "b": 0}, {}, terminateds={"a": True})
    game.add_env_step({"b": 2}, {"b": 0}, {})
    successor = game.cut()
    assert successor.agent_ids == {"b"}
    with pytest.raises(ValueError, match="'a' has finished"):
        successor.add_env_step({"b": 3}, {"b": 0}, {"a": 1})
    successor.add_env_step({"b": 3}, {"b": 0}, {}, truncateds={"b": True})
    assert (successor.is_terminated, successor.is_truncated) == (True, False)


def test_agent_ids_may_be_ints_and_tuples():
    game = started(0, 1, (0, 1))
    assert game.get_observations(0, 0) == {0: 0}
    assert game.get_observations(0, (0, 1)) == {(0, 1): 0}
    assert game.get_observations(0, [0, 1, 7]) == {0: 0, 1: 0}


def test_agents_may_have_different_model_outputs():
    game = started("learner", "scripted")
    for t in (1, 2):
        both = dict.fromkeys(game.agent_ids, t)
        game.add_env_step(both, both, {}, extra_model_outputs={"learner": {"logp": -t}})
    assert game.get_extra_model_outputs("logp") == {"learner": [-1, -2]}
    assert game.get_extra_model_outputs("logp", -1, fill=0) == {"learner": -2, "scripted": 0}


def test_a_hanging_action_is_a_copy_and_gives_fill_its_shape():
    game, action = started("a"), np.ones(2)
    game.add_env_step({"b": 1}, {"a": action}, {})
    action[:] = 5
    assert np.array_equal(game.get_actions([-2, -1], "a", fill=0)["a"], [[0, 0], [1, 1]])


def two_turns(id_="game", last_observation=2):
    game = started("a", id_=id_, observation_space={"a": Box(0, 9, ())})
    game.add_env_step({"b": 1}, {"a": 0}, {"a": 1}, extra_model_outputs={"a": {"logp": 0}})
    game.add_env_step({"a": last_observation}, {"b": 0}, {"b": 1}, extra_model_outputs={"b": {"logp": 0}})
    return game


def step(**changes):
    valid = {"observations": {"b": 3}, "actions": {"a": 0}, "rewards": {"a": 1}}
    return lambda game: game.add_env_step(**valid | {"extra_model_outputs": {"a": {"logp": 0}}} | changes)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda game: game.add_env_reset(observations={"a": 0}), "already reset"),
        (step(actions={}), r"agents to act are \['a'\]"),
        (step(actions={"a": 0, "b": 0}), "agents to act"),
        (step(rewards={"a": 1, "b": "much"}), "one number"),
        (step(extra_model_outputs={}), "same extra model outputs"),
        (step(extra_model_outputs={"b": {"logp": 0}}), "did not act"),
        (step(truncateds=END), "'a' is truncated without an observation"),
        (step(observations={"a": np.zeros(3)}), r"agent 'a' has shape \(3,\), which does not fit Box"),
        (step(observations={"__all__": 0}), "cannot name an agent"),
        (lambda game: game.concat_episode(two_turns()[1:]), "ends at env_t=2"),
        (lambda game: game.concat_episode(two_turns("other").cut()), "different episodes"),
        (lambda game: game.concat_episode(two_turns(last_observation=7).cut()), "'a' do not meet"),
        (lambda game: game.concat_episode(SingleAgentEpisode("game")), "cannot be continued"),
        (lambda game: game[::2], "stride"),
        (lambda game: game.cut(-1), "0 or more"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, message):
    game = two_turns()
    with pytest.raises(ValueError, match=message):
        misuse(game)
    for played in (game, untouched := two_turns()):
        step()(played)
    assert game_summary(game) == game_summary(untouched)


def test_a_game_before_its_reset():
    game = MultiAgentEpisode()
    assert (len(game), game.get_observations(), game[:].is_reset) == (0, {}, False)
    with pytest.raises(IndexError):
        game.get_observations(0)
    with pytest.raises(ValueError, match="add_env_reset"):
        game.add_env_step({}, {}, {})


def test_repr():
    assert repr(two_turns()) == "MultiAgentEpisode(id='game', env_t=0..2, steps={'a': 1, 'b': 0}, return=1, running)"
