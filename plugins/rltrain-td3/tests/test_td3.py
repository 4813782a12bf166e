import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from rltrain_td3.combined import CombinedBuffer, CombinedConfig
from rltrain_td3.td3 import smoothed
from rltrain_td3.unit_range import UnitRange

import rltrain
from rltrain import BatchSpec, ConnectorSetup, Episodes, SingleAgentEpisode, testing

SMALL = ["algorithm=td3", "model.hidden=[32]", "algorithm.batch_size=32", "compile=false", "logger=[jsonl]"]


class Aim(gym.Env):
    """One step, in which the best action is the observation."""

    observation_space = action_space = gym.spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(2, 8, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        return self.goal, -float(np.abs(action - self.goal)[0]) / 5, True, False, {}


def train(folder, *overrides, **options):
    return rltrain.train([*SMALL, f"hydra.run.dir={folder}", *overrides], **options)


def test_every_part_conforms():
    testing.check_algorithm("td3", ["algorithm.learning_starts=32", "algorithm.replay_ratio=0.1", "model.hidden=[8]"])
    testing.check_buffer("combined", ["buffer.capacity=20"])
    testing.check_connector("unit_range")
    testing.check_runner("episodic", ["connector=[frame_stack]"])


def test_smoothing_clips_the_noise_and_then_the_action():
    actions = smoothed(torch.tensor([[0.0, 0.0, 0.9]]), torch.tensor([[0.2, -3.0, 0.4]]), clip=0.5)
    assert actions[0].tolist() == pytest.approx([0.2, -0.5, 1.0])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("buffer", ["prioritized", "combined"])
def test_it_finds_the_best_action(tmp_path, buffer):
    settings = ["algorithm.learning_starts=200", "algorithm.critic_lr=1e-2", "algorithm.actor_lr=3e-3"]
    train(tmp_path, f"buffer={buffer}", "connector=[unit_range]", "stop.env_steps=700", *settings, env=Aim)
    policy = rltrain.load_policy(tmp_path)
    assert [policy.act(np.float32([goal]))[0] for goal in (3, 7)] == pytest.approx([3, 7], abs=0.6)


def test_the_actor_and_the_targets_move_at_every_second_update(tmp_path):
    seen = []

    class Watch(rltrain.Callback):
        def on_iteration_end(self, run):
            td3 = run.learners["default"].module.algorithm
            parts = (td3.critics, td3.actor, td3.target_critics, td3.target_actor)
            seen.append([torch.nn.utils.parameters_to_vector(part.parameters()).clone() for part in parts])

    train(tmp_path, "algorithm.learning_starts=1", "stop.updates=4", env=Aim, callbacks=[Watch()])
    moved = [[not a.equal(b) for a, b in zip(seen[i], seen[i + 1], strict=True)] for i in range(4)]
    assert moved == [[True, False, False, False], [True] * 4] * 2


def test_discrete_actions_are_refused(tmp_path):
    with pytest.raises(rltrain.UserError, match="td3"):
        train(tmp_path, "env.id=CartPole-v1")


def test_the_buffer_serves_the_latest_transitions_and_always_the_newest():
    episode = SingleAgentEpisode()
    episode.add_env_reset(np.float32([0]))
    for t in range(1, 7):
        episode.add_env_step(np.float32([t]), action=t, reward=10.0 * t, terminated=t == 6)
    buffer = CombinedBuffer(CombinedConfig(capacity=4), BatchSpec(batch_size=64, gamma=0.9))
    buffer.add(Episodes.from_episodes([episode]))
    batch = buffer.sample()
    columns = (batch[name].flatten().tolist() for name in ("obs", "actions", "rewards", "next_obs", "discounts"))
    rows = [(*row[:4], round(row[4], 3)) for row in zip(*columns, strict=True)]
    assert set(rows) == {(2, 3, 30, 3, 0.9), (3, 4, 40, 4, 0.9), (4, 5, 50, 5, 0.9), (5, 6, 60, 6, 0)}
    assert rows[0] == (5, 6, 60, 6, 0)
    twin = CombinedBuffer(CombinedConfig(capacity=4), BatchSpec(batch_size=64, seed=1))
    twin.load_state_dict(buffer.state_dict())
    assert twin.sample()["obs"].equal(buffer.sample()["obs"])


def test_the_connector_maps_the_bounds_to_one():
    space = gym.spaces.Box(np.float32([0, -1, 2]), np.float32([10, 3, 2]))
    connector = UnitRange(None, ConnectorSetup(space, space, 0.9))
    assert connector(obs=torch.tensor([[0, 3, 2], [7.5, 1, 2]])).tolist() == [[-1, 1, 0], [0.5, 0, 0]]
    with pytest.raises(rltrain.UserError, match="bounded Box"):
        UnitRange(None, ConnectorSetup(gym.spaces.Discrete(2), space, 0.9))


def test_the_runner_stops_at_each_end_of_an_episode(tmp_path):
    env = ["env.id=Pendulum-v1", "env.kwargs.max_episode_steps=7", "eval.episodes=0"]
    train(tmp_path, "runner=episodic", *env, "stop.env_steps=20", "metrics.every_steps=1")
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [(row["env_steps"], row["episodes"]) for row in rows] == [(7, 1), (14, 2), (21, 3)]
