"""Algorithms, buffers and connectors resume exactly, act in workers and export, with memory too."""

import numpy as np
import pytest
import torch

import rltrain
from rltrain.serving.onnx_file import export
from serving.test_export import OnnxPolicy, by_name

REPLAY = "algorithm.learning_starts=16 algorithm.replay_ratio=0.1"
MEMORY = "model=gru model.width=8 model.max_seq_len=4 model.burn_in_len=2"
BITS = "env.id=rltrain_plugins.envs.bit_flip:BitFlip env.kwargs.bits=5"
CASES = {
    "xqc": f"algorithm=xqc env.id=Pendulum-v1 algorithm.critic_hidden=[8] algorithm.noise_color=1 {REPLAY} {MEMORY}",
    "rainbow": f"algorithm=rainbow algorithm.width=8 buffer=hindsight buffer.alpha=0.6 {BITS} {REPLAY} {MEMORY}",
    "pqn": f"algorithm=pqn connector=[rnd,frame_stack] algorithm.epochs=1 {MEMORY}",
    "qmix": f"algorithm=qmix env=pettingzoo env.central_critic=state buffer.alpha=0.6 {REPLAY} {MEMORY}",
}
SMALL = "model.hidden=[8] runner.num_envs=2 runner.fragment_length=8 algorithm.batch_size=32 stop.env_steps=96"


class Pause(rltrain.Callback):
    dispensable = True

    def on_iteration_end(self, run):
        if run.env_steps == 48:
            run.checkpoint()
        elif run.env_steps == 64:
            raise KeyError("killed")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(4)
def test_it_resumes_exactly_in_workers_and_exports(train, tmp_path, name):
    overrides = f"{CASES[name]} {SMALL} runner=subprocess runner.workers=1".split()
    whole = train(*overrides)
    with pytest.raises(KeyError, match="killed"):
        train(*overrides, f"hydra.run.dir={tmp_path}/killed", callbacks=[Pause()])
    resumed = rltrain.resume(tmp_path / "killed")
    assert resumed.updates == whole.updates > 0
    policies = [rltrain.load_policy(result.run_dir) for result in (whole, resumed)]
    weights = [list(policy.modules["default"].parameters()) for policy in policies]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    export(rltrain.load_policy(whole.run_dir).modules["default"], tmp_path / "policy.onnx")
    exported, policy = OnnxPolicy(tmp_path / "policy.onnx", 1), policies[0]
    space, agent = policy.modules["default"].spaces.observation, next(iter(policy.policy_of))
    space.seed(0)
    for t in range(10):
        obs = space.sample()
        action = exported.act([by_name("obs", obs) | {"first": t == 0}])["action"][0]
        np.testing.assert_allclose(action, policy.act(obs, agent=agent), atol=1e-4)
