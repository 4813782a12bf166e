"""Whole runs on a GPU. A CUDA graph must do what eager CUDA does, and a checkpoint must move between devices."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rltrain
from probes import Noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

REPLAY = ["algorithm.learning_starts=40", "algorithm.batch_size=40", "stop.updates=8", "runner.fragment_length=4"]
PPO = ["algorithm.epochs=1", "stop.updates=2"]
PENDULUM = "env.id=Pendulum-v1"
CASES = {
    "ppo": [*PPO, "connector=[normalize_obs,frame_stack,prev_action_reward,normalize_reward]", PENDULUM],
    "dqn": ["algorithm=dqn", "buffer=prioritized", *REPLAY],
    "sac": ["algorithm=sac", PENDULUM, *REPLAY],
    "sac_discrete_bf16": ["algorithm=sac", "precision=bf16", *REPLAY],
    "ppo_lstm": [*PPO, "model=lstm", "model.max_seq_len=4"],
    "dqn_gru": ["algorithm=dqn", "model=gru", "model.max_seq_len=4", *REPLAY],
    "ppo_gtrxl": [*PPO, "model=gtrxl", "model.max_seq_len=4"],
    "ppo_cnn": PPO,
}


def assert_same_losses(first, second):
    losses = [name for name in first.metrics if name.endswith("loss")]
    assert losses
    assert [second.metrics[name] for name in losses] == pytest.approx(
        [first.metrics[n] for n in losses], rel=0.03, abs=1e-3
    )


@pytest.mark.parametrize("mode", ["auto", "true"], ids=["graph", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_graphs_match_eager(train, notices, case, mode):
    env = partial(Noise, Box(0, 255, (40, 40, 3), np.uint8), Discrete(3)) if "cnn" in case else None
    runs = [train(*CASES[case], "device=cuda", f"compile={m}", "eval.episodes=1", env=env) for m in ("false", mode)]
    assert_same_losses(*runs)
    assert not any("eagerly" in notice for notice in notices)


@pytest.mark.parametrize("mode", ["auto", "true"], ids=["graph", "compiled"])
@pytest.mark.parametrize("algorithm", ["cql", "iql", "bc"])
def test_offline_graphs_match_eager(train, notices, tmp_path, algorithm, mode):
    rng = np.random.default_rng(0)
    columns = {"observations": (400, 3), "next_observations": (400, 3), "actions": (400, 1), "rewards": 400}
    columns = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in columns.items()}
    np.savez(tmp_path / "steps.npz", **columns, terminals=np.ones(400, bool), timeouts=np.zeros(400, bool))
    overrides = [f"algorithm={algorithm}", f"dataset.path={tmp_path}/steps.npz", "stop.updates=5", "device=cuda"]
    assert_same_losses(*(train(*overrides, f"compile={m}") for m in ("false", mode)))
    assert not any("eagerly" in notice for notice in notices)


def test_a_checkpoint_moves_between_devices(train):
    first = train(*CASES["sac"], "device=cuda", "compile=auto")
    for device, updates in (("cpu", 16), ("cuda", 24)):
        assert rltrain.resume(first.run_dir, [f"device={device}", f"stop.updates={updates}"]).updates == updates
    obs = np.float32([1, 0, 0.5])
    on_cpu, on_gpu = (rltrain.load_policy(first.run_dir, device=device).act(obs) for device in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


def test_auto_takes_the_gpu_only_where_it_pays(train):
    for overrides, device in ((CASES["sac"][:2], "cuda"), ([], "cpu")):
        run_dir = train(*overrides, "device=auto", "stop.env_steps=1").run_dir
        assert f"device: {device}\n" in (run_dir / "config.yaml").read_text()
