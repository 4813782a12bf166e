import numpy as np
import pytest

import rltrain
from built_ins.runners.support import Watcher, train
from rltrain.protocols import EnvRequest
from rltrain_plugins.envs.atari import AtariConfig, AtariSource

ale_py = pytest.importorskip("ale_py")


def test_returns_are_whole_games_true_scores_and_frames_are_single(tmp_path):
    """A plain ALE env replays the actions. Space Invaders pays 5 to 30 a hit, and has three lives."""
    overrides = ["experiment=ppo_atari", "env.id=space_invaders", "runner.num_envs=1", "runner.fragment_length=1100"]
    overrides += ["env.kwargs={noop_max:0,use_fire_reset:false}", "stop.env_steps=1", "algorithm.epochs=1"]
    train(tmp_path, *overrides, "model.channels=[4,4]", "model.image_features=8", callbacks=[watcher := Watcher()])
    (fragment,) = watcher.fragments
    game = fragment[0]

    plain = ale_py.AtariEnv("space_invaders", obs_type="ram", frameskip=4, repeat_action_probability=0)
    plain.reset(seed=0)
    steps = [plain.step(action) for action in fragment.columns["actions"][: len(game)]]
    assert [step[2] for step in steps] == [False] * (len(game) - 1) + [True]
    assert watcher.episodes[0].episode_return == sum(step[1] for step in steps) > 0
    assert fragment.columns["rewards"].max() >= 5
    assert len(set(fragment.learning_rewards[fragment.learning_rewards > 0])) == 1  # clipped, and then scaled
    frames = fragment.columns["obs"]
    assert (frames.shape, frames.dtype) == ((fragment.steps + len(fragment), 84, 84), np.uint8)


@pytest.mark.slow
def test_dqn_with_a_horizon_evaluates_and_resumes(tmp_path):
    overrides = ["experiment=dqn_atari", "runner.num_envs=1", "runner.horizon=10", "algorithm.learning_starts=20"]
    overrides += ["buffer.capacity=100", "model.image_features=8", "eval.episodes=1", "stop.env_steps=30"]
    first = train(tmp_path, *overrides)
    assert first.metrics["episode_length_mean"] == first.metrics["eval_length_mean"] == 10
    assert rltrain.resume(tmp_path, ["stop.env_steps=50"]).updates > first.updates > 0


def test_a_seed_repeats_a_game_with_sticky_actions():
    env = AtariSource(AtariConfig(id="ALE/Pong-v5"), None).make(EnvRequest(num_envs=1))
    actions = np.random.default_rng(0).integers(6, size=(60, 1))

    def play(seed):
        env.reset(seed)
        return np.stack([env.step([action])[0].obs.copy() for action in actions])

    first = play(1)
    assert not np.array_equal(first, play(2))
    np.testing.assert_array_equal(first, play(1))
    assert env.call("render")[0].shape == (84, 84, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=Brekout", "Did you mean 'breakout'"),
        ("env.kwargs.reward_clipping=true", "clip_reward connector"),
        ("env.kwargs.stack_num=4", "connector.frame_stack.frames"),
        ("env.kwargs.episodic_life=true", "whole games"),
        ("env.kwargs.frame_skip=2", "Did you mean 'frameskip'"),
        ("env.kwargs.frameskip=0", "1 or more"),
    ],
)
def test_refusals(override, message, tmp_path):
    with pytest.raises(rltrain.UserError, match=message):
        train(tmp_path, "env=atari", override)
