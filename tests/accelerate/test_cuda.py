"""Whole runs on a GPU, or on the stand-in where there is none. A CUDA graph must do what eager CUDA does."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rltrain
from probes import Noise

pytestmark = pytest.mark.usefixtures("gpu")

REPLAY = ["algorithm.learning_starts=40", "algorithm.batch_size=40", "stop.updates=8", "runner.fragment_length=4"]
PPO = [
    "algorithm.epochs=1",
    "stop.updates=3",
    "runner.num_envs=4",
    "runner.fragment_length=16",
    "algorithm.batch_size=32",
]
# Without Triton the two are the same.
MODES = pytest.mark.parametrize("mode", ["auto", "true"] if torch.cuda.is_available() else ["auto"])
PARTS = f"plugins=[{Path(__file__).with_name('parts.py')}]"
PENDULUM = "env.id=Pendulum-v1"
SPREAD = ["env=pettingzoo", "env.id=mpe2:mpe/simple_spread-v4", "env.kwargs.continuous_actions=true"]
CASES = {
    "ppo": [*PPO, "connector=[normalize_obs,frame_stack,prev_action_reward,normalize_reward]", PENDULUM],
    "dqn": ["algorithm=dqn", "buffer=prioritized", *REPLAY],
    "sac": ["algorithm=sac", PENDULUM, *REPLAY],
    "sac_discrete_bf16": ["algorithm=sac", "precision=bf16", *REPLAY],
    "ppo_lstm": [*PPO, "model=lstm", "model.max_seq_len=4"],
    "dqn_gru": ["algorithm=dqn", "model=gru", "model.max_seq_len=4", *REPLAY],
    "ppo_gtrxl": [*PPO, "model=gtrxl", "model.max_seq_len=4"],
    "ppo_cnn": PPO,
    "xqc": ["algorithm=xqc", PENDULUM, *REPLAY, "algorithm.noise_color=1"],
    "rainbow": ["algorithm=rainbow", *REPLAY],
    "pqn_rnd": ["algorithm=pqn", "connector=[rnd]", *PPO],
    "qmix_gru": ["algorithm=qmix", *SPREAD[:2], "model=gru", "model.max_seq_len=4", *REPLAY],
    "hindsight": ["algorithm=dqn", "buffer=hindsight", "env.id=rltrain_plugins.envs.bit_flip:BitFlip", *REPLAY],
    "td3": ["algorithm=td3", PENDULUM, *REPLAY],
    "sac_lstm": ["algorithm=sac", PENDULUM, "model=lstm", "model.max_seq_len=4", "model.burn_in_len=3", *REPLAY],
    "tensor_ppo": [*PPO, "env.id=rltrain_plugins.tensor_envs:CartPole"],
    "tensor_sac": ["algorithm=sac", "env.id=rltrain_plugins.tensor_envs:Pendulum", *REPLAY],
    "dropout": [*PPO, PARTS, "model=dropout"],
    "from_numpy": [*PPO, PARTS, "connector=[shifted]"],
    "random_teammate": [
        *PPO,
        *SPREAD,
        "policies.a.agents=[agent_0]",
        "policies.b.agents=['*']",
        "policies.b.algorithm=random",
    ],
    "self_play": [*PPO, "env=pettingzoo", "env.id=classic/tictactoe-v3", "self_play.pool=2", "eval.opponent=random"],
    "workers": [*PPO, "runner=subprocess", "runner.workers=1"],
}


def assert_same_losses(first, second):
    losses = [name for name in first.metrics if name.endswith("loss")]
    assert losses
    assert [second.metrics[name] for name in losses] == pytest.approx(
        [first.metrics[n] for n in losses], rel=0.03, abs=1e-3
    )


@MODES
@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(22)
def test_graphs_match_eager(train, notices, case, mode):
    env = partial(Noise, Box(0, 255, (40, 40, 3), np.uint8), Discrete(3)) if "cnn" in case else None
    runs = [
        train(*CASES[case], "device=cuda", f"compile={m}", "eval.episodes=2", "eval.horizon=9", env=env)
        for m in ("false", mode)
    ]
    assert_same_losses(*runs)
    assert not any("eagerly" in notice for notice in notices)


@MODES
@pytest.mark.parametrize("algorithm", ["cql", "iql", "bc"])
@pytest.mark.one_in(3)
def test_offline_graphs_match_eager(train, notices, tmp_path, algorithm, mode):
    rng = np.random.default_rng(0)
    columns = {"observations": (400, 3), "next_observations": (400, 3), "actions": (400, 1), "rewards": 400}
    columns = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in columns.items()}
    np.savez(tmp_path / "steps.npz", **columns, terminals=np.ones(400, bool), timeouts=np.zeros(400, bool))
    overrides = [f"algorithm={algorithm}", f"dataset.path={tmp_path}/steps.npz", "stop.updates=5", "device=cuda"]
    assert_same_losses(*(train(*overrides, f"compile={m}") for m in ("false", mode)))
    assert not any("eagerly" in notice for notice in notices)


@pytest.mark.slow
def test_a_checkpoint_moves_between_devices(train):
    first = train(*CASES["sac"], "device=cuda", "compile=auto")
    for device, updates in (("cpu", 16), ("cuda", 24)):
        assert rltrain.resume(first.run_dir, [f"device={device}", f"stop.updates={updates}"]).updates == updates
    obs = np.float32([1, 0, 0.5])
    on_cpu, on_gpu = (rltrain.load_policy(first.run_dir, device=device).act(obs) for device in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


@pytest.mark.slow
def test_auto_takes_the_gpu_only_where_it_pays(train):
    for overrides, device in (([*CASES["sac"][:2], "model.hidden=[256,256]"], "cuda"), ([], "cpu")):
        run_dir = train(*overrides, "device=auto", "stop.env_steps=1").run_dir
        assert f"device: {device}\n" in (run_dir / "config.yaml").read_text()


@pytest.mark.slow
def test_a_seed_reproduces_dropout_and_so_does_a_resume(train, rows):
    overrides = [*CASES["dropout"][2:], "algorithm.lr_schedule=constant", "device=cuda", "compile=auto"]
    whole = train(*overrides, "stop.env_steps=256")
    torch.nn.functional.dropout(torch.ones(9, device="cuda"))
    first = train(*overrides, "stop.env_steps=128")
    rltrain.resume(first.run_dir, ["stop.env_steps=256"])
    weights = [rltrain.load_policy(run.run_dir).modules["default"].algorithm.state_dict() for run in (whole, first)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
