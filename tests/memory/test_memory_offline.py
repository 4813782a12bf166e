"""The offline algorithms with memory, on data that has no stored states."""

import numpy as np
import pytest

import rltrain
from memory.memory_cases import MODELS, train

SMALL = "model.hidden=[16] model.max_seq_len=3 model.burn_in_len=2 algorithm.batch_size=48"


def cue_dataset(path, *, discrete=False):
    """Episodes show a sign, then two zeros. Every action repeats the sign."""
    signs = np.tile(np.float32([1, -1]), 20)
    observations = np.stack([signs, 0 * signs, 0 * signs], axis=1).reshape(-1, 1)
    actions = (signs > 0).repeat(3).astype(int) if discrete else signs.repeat(3)[:, None] / 2
    np.savez(path, observations=observations, actions=actions, rewards=np.ones(120), terminals=np.arange(120) % 3 == 2)
    return f"dataset.path={path}"


@pytest.mark.parametrize("model", MODELS)
def test_a_clone_repeats_a_sign_that_it_no_longer_sees(tmp_path, model):
    data = cue_dataset(tmp_path / "cues.npz", discrete=True)
    result = train(tmp_path / "run", "algorithm=bc algorithm.lr=0.02 stop.updates=60", MODELS[model], SMALL, data)
    policy = rltrain.load_policy(result.run_dir)
    for sign, action in ((1, 1), (-1, 0)):
        policy.reset()
        assert [policy.act(np.float32([x])) for x in (sign, 0, 0)] == [action] * 3


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("algorithm", ["cql", "iql"])
@pytest.mark.parametrize("discrete", [False, True])
def test_value_based_algorithms_train(tmp_path, model, algorithm, discrete):
    data = cue_dataset(tmp_path / "cues.npz", discrete=discrete)
    result = train(tmp_path / "run", f"algorithm={algorithm} stop.updates=2", MODELS[model], SMALL, data)
    losses = [value for name, value in result.metrics.items() if name.endswith("_loss")]
    assert losses and np.isfinite(losses).all()
