"""Memory as a user meets it: settings, presets, saved policies, and the tasks that need it."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rltrain
from built_ins.models.memory_cases import FROZEN, MODELS, SMALL, Noise, record, train
from rltrain import UserError
from rltrain.accelerate import Accelerator
from rltrain.policy.actor import Actor
from rltrain_plugins.envs.delayed_cue import DelayedCue
from rltrain_plugins.envs.wrappers import KeepEntries

ROOT = Path(__file__).parents[3]
PRESETS = sorted(path.stem for model in MODELS for path in ROOT.glob(f"conf/experiment/*_{model}_*.yaml"))


@pytest.mark.slow
def test_a_saved_policy_remembers_the_cue_until_it_is_reset(tmp_path):
    short = "+env.kwargs.delay=2 model.max_seq_len=4 model.width=16 algorithm.batch_size=64 algorithm.lr=5e-3"
    quick = "algorithm.learning_starts=200 algorithm.replay_ratio=0.25 stop.env_steps=1000"
    policy = rltrain.load_policy(train(tmp_path, "experiment=dqn_lstm_delayed_cue", short, quick).run_dir)
    for cue in (0, 1, 1, 0):
        policy.reset()
        assert [policy.act(obs) for obs in (cue, 2, 2, 3)][-1] == cue


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.one_in(3)
def test_reset_clears_a_saved_policy(tmp_path, model):
    policy = rltrain.load_policy(train(tmp_path, MODELS[model], SMALL, env=lambda: Noise(continuous=True)).run_dir)

    def play():
        return np.array([policy.act(np.ones(3, np.float32)) for _ in range(3)])

    policy.act(-np.ones(3, np.float32))
    after_another_step = play()
    policy.reset()
    first = play()
    policy.reset()
    assert (play() == first).all()
    assert (after_another_step != first).all()


@pytest.mark.slow
def test_attention_does_the_same_work_at_every_step_of_an_episode(tmp_path):
    module = record(tmp_path, "gtrxl", "ppo").module
    actor, inputs = Actor(module, 1, Accelerator(compile=False), None), []
    module.algorithm.encoder.memory.register_forward_pre_hook(lambda _, given: inputs.append(given[:2]))
    for _ in range(20):
        actor()
    assert {(x.shape, past.shape) for x, past in inputs} == {((1, 1, 3), (1, 3, 17))}
    assert inputs[-1][1][..., -1].all()  # the window has filled


class MaskedImages(Noise):
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (6, 6, 3), np.uint8),
        door=gym.spaces.Discrete(2),
        action_mask=gym.spaces.MultiBinary(3),
    )

    def draw(self):
        self.legal = self.np_random.integers(3)
        image = self.np_random.integers(256, size=(6, 6, 3), dtype=np.uint8)
        return {"image": image, "door": 1, "action_mask": np.eye(3, dtype=np.int8)[self.legal]}

    def step(self, action):
        assert action == self.legal
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "algorithm"), list(zip(MODELS, FROZEN, strict=True)))
def test_memory_sits_over_images_with_action_masks(tmp_path, model, algorithm):
    overrides = "model.channels=[4] model.image_features=8 model.burn_in_len=2 model.prev_action=true"
    result = train(tmp_path, FROZEN[algorithm], MODELS[model], SMALL, overrides, env=MaskedImages)
    policy, env = rltrain.load_policy(result.run_dir), MaskedImages()
    assert result.updates
    assert [policy.act(env.reset(seed=seed)[0]) - env.legal for seed in range(6)] == [0] * 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.batch_size=16", "model.max_seq_len=16 or less, or algorithm.batch_size=20 or more"),
        ("runner.fragment_length=8", "model.max_seq_len=8 or less, or runner.fragment_length=20 or more"),
        ("algorithm=dqn buffer.capacity=10", "model.max_seq_len=10 or less, or buffer.capacity=20 or more"),
        ("model.max_seq_len=0", "model.max_seq_len=0 .* at least 1"),
        ("model.burn_in_len=-1", "model.burn_in_len=-1 .* at least 0"),
        ("algorithm=dqn buffer=reservoir", "needs sequences.*buffer=uniform"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", "model=lstm stop.env_steps=100", overrides)
    assert not (tmp_path / "run").exists()


class StopAtOnce(rltrain.Callback):
    def on_start(self, run):
        self.model = run.config.model.plugin.name
        run.stop()


@pytest.mark.parametrize("preset", [*PRESETS, "bench/ppo_lstm"])
@pytest.mark.one_in(3)
def test_presets_start(tmp_path, preset):
    if preset.startswith("ppo"):
        pytest.importorskip("popgym")
    stop = StopAtOnce()
    train(tmp_path, f"experiment={preset}", callbacks=[stop])
    assert stop.model == preset.split("_")[1]


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.S)
    (tmp_path / "decay.py").write_text(examples[-1])
    monkeypatch.chdir(tmp_path)
    result = train(tmp_path / "run", "plugins=[decay.py] model=decay model.burn_in_len=2", SMALL)
    memory = rltrain.load_policy(result.run_dir).modules["default"].setup.encoders[0].memory
    assert memory(torch.ones(1, 3, 4), torch.zeros(1, 1, 4), None)[1][0, :, 0].tolist() == pytest.approx([1, 1.9, 2.71])


@pytest.mark.parametrize(("miss", "reward"), [(0, 1), (1, -1)])
def test_the_cue_shows_once_and_only_the_answer_pays(miss, reward):
    env = DelayedCue(cues=3, delay=2)
    cue, _ = env.reset(seed=0)
    steps = [env.step((cue + miss) % 3)[:3] for _ in range(4)]
    assert steps == [(3, 0, False), (3, 0, False), (4, 0, False), (3, reward, True)]
    assert {env.reset()[0] for _ in range(50)} == {0, 1, 2}


def test_keep_entries_picks_values_and_bounds():
    whole, kept = gym.make("Pendulum-v1"), KeepEntries(gym.make("Pendulum-v1"), entries=[2, 0])
    assert kept.observation_space == gym.spaces.Box(np.float32([-8, -1]), np.float32([8, 1]))
    assert (kept.reset(seed=0)[0] == whole.reset(seed=0)[0][[2, 0]]).all()


@pytest.mark.parametrize("entries", [[], [3], [-1], [0.5], 1, "0"])
def test_keep_entries_refuses_entries_that_are_not_there(entries):
    with pytest.raises(UserError, match="integers from 0 to 2"):
        KeepEntries(gym.make("Pendulum-v1"), entries)
