"""The offline algorithms with memory, on data that has no stored states."""

import numpy as np
import pytest

import rltrain
from built_ins.models.memory_cases import MODELS, train

SMALL = "model.hidden=[16] model.max_seq_len=3 model.burn_in_len=2 algorithm.batch_size=48"


def cue_dataset(path, *, discrete=False):
    """Episodes show a sign, then two zeros. Every action repeats the sign."""
    signs = np.tile(np.float32([1, -1]), 20)
    observations = np.stack([signs, 0 * signs, 0 * signs], axis=1).reshape(-1, 1)
    actions = (signs > 0).repeat(3).astype(int) if discrete else signs.repeat(3)[:, None] / 2
    np.savez(path, observations=observations, actions=actions, rewards=np.ones(120), terminals=np.arange(120) % 3 == 2)
    return f"dataset.path={path}"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.one_in(2)
def test_a_clone_repeats_a_sign_that_it_no_longer_sees(tmp_path, model):
    data = cue_dataset(tmp_path / "cues.npz", discrete=True)
    result = train(tmp_path / "run", "algorithm=bc algorithm.lr=0.02 stop.updates=60", MODELS[model], SMALL, data)
    policy = rltrain.load_policy(result.run_dir)
    for sign, action in ((1, 1), (-1, 0)):
        policy.reset()
        assert [policy.act(np.float32([x])) for x in (sign, 0, 0)] == [action] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("model", "discrete"), list(zip(MODELS, [False, True, False], strict=True)))
@pytest.mark.parametrize("algorithm", ["cql", "iql"])
def test_critics_value_a_step_that_only_memory_can_place(tmp_path, model, algorithm, discrete):
    """Steps 1 and 2 look alike, and are worth 1.5 and 1. Without memory, the mean error would be about 0.15."""
    data = cue_dataset(tmp_path / "cues.npz", discrete=discrete)
    quick = "algorithm.gamma=0.5 algorithm.critic_lr=0.01 algorithm.tau=0.2 stop.updates=150 buffer.n_step=3"
    quick += " normalize=false model.layer_norm=false"
    quick += " algorithm.min_q_weight=0 algorithm.num_actions=1" * (algorithm == "cql")
    metrics = train(tmp_path / "run", f"algorithm={algorithm}", quick, MODELS[model], SMALL, data).metrics
    assert metrics["heldout_td_error"] < 0.08
