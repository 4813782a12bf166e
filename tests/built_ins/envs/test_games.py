"""What reaches the learners, against the games' own books."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from probes import config_of
from random_games import Simultaneous, TurnBased
from rltrain import MultiAgentEpisode, Sampler, SamplerSettings, UserError
from rltrain.accelerate import Accelerator
from rltrain.training.assembly import problem_of
from rltrain.training.learner import Learner
from rltrain.training.roster import build_roster


def table_for(make, *overrides, **settings):
    config = config_of("env=pettingzoo", "model.hidden=[4]", *overrides)
    source, accelerator = config.env.build(make), Accelerator(compile=False)
    roster = build_roster(config, source.agents(), accelerator, problem_of(config, source.agents(), source), {})
    sampler = Sampler(source, roster.modules, roster.lineup, SamplerSettings(**{"num_envs": 1} | settings), accelerator)
    sampler.reset(0)
    return sampler, roster


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("irregular", [False, True])
@pytest.mark.parametrize("kind", [Simultaneous, TurnBased])
@pytest.mark.one_in(40)
def test_every_reward_goes_to_the_action_before_it(kind, irregular, seed):
    rng, paid = np.random.default_rng(seed), {}
    horizon, soft = [(None, False), (4, False), (2, True)][seed % 3]
    overrides = [f"share_policies={seed % 2 == 0}", "connector=[frame_stack]"]
    sampler, _ = table_for(
        partial(kind, 3, irregular, paid), *overrides, num_envs=3, horizon=horizon, soft_horizon=soft
    )
    received, ended, reported, steps = {}, set(), 0, 0
    for ticks in rng.choice([1, 2, 9], 15):
        sample = sampler.sample(ticks)
        steps += sample.env_steps - 3 * ticks
        reported += sum(finished["return"].sum() for finished in sample.finished.values())
        for chunk in (chunk for episodes in sample.episodes.values() for chunk in episodes):
            games, times, agents = np.array(chunk.get_observations()).T
            key = int(games[0]), chunk.agent_id
            assert (set(games), set(agents), key in ended) == ({key[0]}, {int(key[1][1:])}, False)
            assert chunk.t_started == len(received.setdefault(key, []))
            assert soft or times.max() <= (horizon or np.inf)
            received[key] += list(chunk.get_rewards())
            ended |= {key} if chunk.is_done else set()
    assert steps == 0
    assert len(ended) > 5
    for key, rewards in paid.items():
        assert received.get(key, []) == (rewards if key in ended else rewards[: len(received.get(key, []))])
        assert len(received.get(key, [])) >= len(rewards) - 1  # only the newest action may still hang
    assert soft or reported == sum(sum(paid[key]) for key in ended)


@pytest.mark.parametrize("kind", [Simultaneous, TurnBased])
@pytest.mark.parametrize("model", ["connector=[frame_stack,prev_action_reward]", "model=gru"])
def test_each_agent_keeps_its_own_history(kind, model):
    """With unchanged weights, learning finds the probabilities that acting stored."""
    sampler, roster = table_for(
        partial(kind, 4), model, "connector=[normalize_obs]" if "gru" in model else "seed=0", num_envs=3
    )
    module = roster.modules["default"]
    with torch.no_grad():
        module.algorithm.actor.output.weight.normal_()
        for name, weight in module.named_parameters():
            if name.endswith("actor.hidden.0.weight") and "gru" not in model:
                weight[:, :12:3] = 0  # the game's seed is far too large an input
    learner = Learner(module)
    learner.process(sampler.sample(5).episodes["default"])  # the first steps are taken before there are statistics
    sampler.reset(1)
    for ticks in (7, 3, 12):
        episodes = sampler.sample(ticks).episodes["default"]
        learner.process(episodes)
        learner.buffer.add(episodes)
        assert np.ptp(episodes.columns["logp"][episodes.step_rows]) > 0.01
        assert [module.measure(batch)["kl"] for batch in learner.buffer] == pytest.approx(
            [0] * len(list(learner.buffer)), abs=1e-6
        )


class Scripted(ParallelEnv):
    metadata = {"name": "scripted"}
    possible_agents = ["a", "b", "c"]

    def __init__(self, first, *steps):
        self.first, self.steps = first, steps

    def observation_space(self, agent):
        return Box(0, 9, ())

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.first)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        """Each step of the script gives who observes, who terminates and who is truncated. Observers earn 1."""
        observers, terminated, truncated = self.steps[self.t]
        self.t += 1
        self.agents = [agent for agent in observers if agent not in terminated + truncated]
        flags = [dict.fromkeys(agents, True) for agents in (terminated, truncated)]
        return dict.fromkeys(observers, self.t), dict.fromkeys(observers, 1), *flags, {}


def test_joining_and_leaving():
    script = [("a", "", ""), ("ab", "", ""), ("abc", "c", ""), ("ab", "b", ""), ("a", "a", "")]
    sample = table_for(partial(Scripted, "a", *script))[0].sample(5)
    (game,) = sample.episodes["default"].games()
    assert isinstance(game, MultiAgentEpisode)
    assert {agent: len(part) for agent, part in game.agent_episodes.items()} == {"a": 5, "b": 2}
    assert (sample.env_steps, game.env_steps(), game.agent_steps()) == (5, 5, 7)


def test_a_truncation_that_empties_the_agent_list():
    sampler, _ = table_for(partial(Scripted, "ab", ("ab", "", ""), ("ab", "", ""), ("ab", "", "ab")))
    chunks = [(len(c), c.is_truncated, float(c.get_observations(-1))) for c in sampler.sample(4).episodes["default"]]
    assert chunks == [(3, True, 3), (1, False, 1)] * 2


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([("a", "", "b")], "'b' was truncated without an observation"),
        ([("ab", "b", ""), ("ab", "", "")], "'b' was paid 1 after its end"),
        ([("a", "a", "")], "'b' left the game without"),
        ([("abz", "", "")], "Unknown agent 'z'"),
    ],
)
def test_a_game_that_breaks_the_rules_names_the_agent(script, message):
    with pytest.raises(UserError, match=message):
        table_for(partial(Scripted, "ab", *script))[0].sample(len(script))


def test_the_loser_of_a_board_game_gets_its_reward():
    sampler, _ = table_for(None, "env.id=classic/tictactoe-v3")
    games = [game for game in sampler.sample(200).episodes["default"].games() if game.is_done]
    outcomes = set()
    for game in games:
        first, second = (game.agent_episodes[agent] for agent in ("player_1", "player_2"))
        assert first.is_terminated
        assert second.is_terminated
        assert not np.any([*first.get_rewards()[:-1], *second.get_rewards()[:-1]])
        outcomes.add((first.get_return(), second.get_return(), len(first) - len(second)))
    assert outcomes == {(1, -1, 1), (-1, 1, 0), (0, 0, 1)}  # an illegal move would give (-1, 0)
