import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

import rltrain
from commands.support import command
from probes import Steady
from rltrain import UserError

BRIEF = ["stop.env_steps=1", "runner.num_envs=2", "runner.fragment_length=16", "model.hidden=[8]"]
OWN_SCALER = ["normalize=false", "connector=[normalize_reward]"]
OBS = np.random.default_rng(0).normal(size=(6, 5, 4)).astype(np.float32)


@pytest.mark.parametrize(
    "parts", [[], ["model=gru", "model.max_seq_len=4"], ["connector=[frame_stack,prev_action_reward]"]]
)
@pytest.mark.one_in(2)
def test_each_row_of_a_batch_is_an_episode_of_its_own(train, parts):
    folder = train(*BRIEF, *parts).run_dir
    together, alone = rltrain.load_policy(folder), [rltrain.load_policy(folder) for _ in range(5)]
    for t, obs in enumerate(OBS):
        if t == 3:
            together.reset([1])
            alone[1].reset()
        for method in ("value", "probabilities", "act"):
            rows = [getattr(policy, method)(row, reward=1.0) for policy, row in zip(alone, obs, strict=True)]
            np.testing.assert_allclose(getattr(together, method)(obs, reward=np.ones(5)), rows, atol=1e-4)
    if parts:
        with pytest.raises(UserError, match="keeps its size"):
            together.act(OBS[0, :3], reward=np.ones(3))


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "dqn"])
def test_samples_have_the_stated_probabilities(train, algorithm):
    exploring = ["algorithm.epsilon=0.4", "algorithm.noise_hold=1"] * (algorithm == "dqn")
    policy = rltrain.load_policy(train(*BRIEF, f"algorithm={algorithm}", *exploring).run_dir, seed=0)
    obs = np.tile(OBS[0, 0], (4000, 1))
    chances = policy.probabilities(obs[0])
    assert np.bincount(policy.act(obs, explore=True)) / 4000 == pytest.approx(chances, abs=0.03)
    assert set(policy.act(obs)) == {chances.argmax()}


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("algorithm", "units"), [("ppo", []), ("dqn", []), ("dqn", OWN_SCALER)])
def test_a_value_is_in_the_envs_units(train, algorithm, units):
    def env():
        return TransformReward(Steady(), lambda reward: 5000 * reward)

    pace = (
        ["algorithm.learning_starts=0", "algorithm.replay_ratio=1"] if algorithm == "dqn" else ["algorithm.epochs=32"]
    )
    run = train(*BRIEF[1:], f"algorithm={algorithm}", *pace, *units, "algorithm.lr=0.1", "stop.env_steps=320", env=env)
    assert rltrain.load_policy(run.run_dir).value([1]) == pytest.approx(5000, rel=0.05)


def test_what_a_policy_cannot_show_is_named(train):
    policy = rltrain.load_policy(train(*BRIEF, "algorithm=bc", "runner=local", "env.id=Pendulum-v1").run_dir)
    with pytest.raises(UserError, match="has no critic"):
        policy.value([0, 1, 0])
    with pytest.raises(UserError, match="Only discrete actions"):
        policy.probabilities([0, 1, 0])


@pytest.mark.slow
def test_an_exported_program_remembers_and_acts_as_the_policy(train):
    folder = train(*BRIEF, "env.id=Pendulum-v1", "connector=[frame_stack]").run_dir
    assert command("export", folder, "--format", "pt2") == 0
    policy, notes = rltrain.load_policy(folder), {"rltrain.json": ""}
    program = torch.export.load(folder / "policy.pt2", extra_files=notes).module()
    assert json.loads(notes["rltrain.json"])["inputs"] == ["obs", "first", "state.obs", "state.present"]
    state = torch.zeros(5, 3, 3), torch.zeros(5, 3, dtype=torch.bool)
    for t, obs in enumerate(OBS[..., :3].copy()):
        actions, *state = program(torch.from_numpy(obs), torch.full((5,), t == 0), *state)
        np.testing.assert_allclose(actions, policy.act(obs), atol=1e-5)
    assert str(Path(rltrain.__file__).parent).encode() not in (folder / "policy.pt2").read_bytes()
