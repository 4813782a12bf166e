import numpy as np
import pytest

import rltrain
from commands.parts import Noise
from commands.support import PARTS, QUICK, command, train
from rltrain.persistence.saved_run import SavedRun
from rltrain.serving.onnx_file import export

pytestmark = pytest.mark.usefixtures("scratch")

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def by_name(name, value):
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for part, item in items for key, leaf in by_name(f"{name}.{part}", item).items()}
    return {name: value}


class OnnxPolicy:
    """What a user would write from the manual."""

    def __init__(self, path, rows):
        self.session = onnxruntime.InferenceSession(path)
        self.feed = {}
        for entry in self.session.get_inputs():
            dtype = entry.type[7:-1].replace("float", "float32").replace("double", "float64")
            self.feed[entry.name] = np.zeros((rows, *entry.shape[1:]), dtype)

    def act(self, rows):
        for name, array in self.feed.items():
            if not name.startswith("state."):
                array[:] = [row[name] for row in rows]
        outputs = dict(
            zip((o.name for o in self.session.get_outputs()), self.session.run(None, self.feed), strict=True)
        )
        self.feed |= {name[5:]: outputs.pop(name) for name in list(outputs) if name.startswith("next_")}
        return outputs


def assert_same_play(folder, kind, rows=4, steps=25):
    """Envs whose episodes end at different times, each with a policy of its own, against one ONNX batch."""
    exported = OnnxPolicy(folder / "policy.onnx", rows)
    envs, policies = [Noise(kind) for _ in range(rows)], [rltrain.load_policy(folder) for _ in range(rows)]
    latest = [(*env.reset(seed=seed), 0.0, True) for seed, env in enumerate(envs)]
    seen = set()
    for _ in range(steps):
        feed = [by_name("obs", o) | {"info.speed": i["speed"], "reward": r, "first": f} for o, i, r, f in latest]
        actions = exported.act(feed)
        for row, (obs, info, reward, _) in enumerate(latest):
            action = policies[row].act(obs, reward=reward, info=info)
            assert set(by_name("action", action)) == set(actions)
            for name, wanted in by_name("action", action).items():
                assert actions[name].dtype == wanted.dtype
                np.testing.assert_allclose(actions[name][row], wanted, atol=1e-4)
            seen.add(str(action))
            obs, reward, ended, _, info = envs[row].step(action)
            latest[row] = (*envs[row].reset(), reward, True) if ended else (obs, info, reward, False)
            if ended:
                policies[row].reset()
    assert len(seen) > 1
    return exported


def noise(kind):
    return [f"plugins=[{PARTS}]", f"env.id={PARTS}:Noise", f"env.kwargs.kind={kind}", "eval.episodes=0"]


@pytest.mark.slow
def test_nested_spaces_of_every_kind_through_every_connector(tmp_path):
    train(tmp_path, *noise("nested"), "connector=[normalize_obs,frame_stack,prev_action_reward]")
    assert command("export", tmp_path) == 0
    assert_same_play(tmp_path, "nested")


def test_masks_and_memory(tmp_path, capsys):
    memory = ["model=lstm", "model.width=8", "model.max_seq_len=4", "algorithm.learning_starts=32"]
    train(tmp_path, "algorithm=dqn", *noise("masked"), *memory, base=QUICK)
    assert command("export", tmp_path) == 0
    exported = assert_same_play(tmp_path, "masked", rows=1)
    assert {"obs.observation", "obs.action_mask", "first", "state.memory.q"} <= set(exported.feed)
    assert "next_state.memory.q: tensor(float) [batch, 1, 16]" in capsys.readouterr().out


def test_a_worked_case_at_two_batch_sizes(tmp_path):
    """Mean 10, std 2, tanh(0.25 x) and actions in [0, 10]: 14 gives 5 + 5 tanh(0.5)."""
    train(tmp_path, "algorithm=sac", *noise("box"), "connector=[normalize_obs]", "model.hidden=[]", base=QUICK)
    (module,) = SavedRun(tmp_path).modules.values()
    state = module.state_dict()
    for suffix, value in {"mean": 10, "scale": 1 / 2, "actor.1.output.weight": 0.25, "actor.1.output.bias": 0}.items():
        for name in (name for name in state if name.endswith(f".{suffix}")):
            state[name].fill_(value)
    export(module, tmp_path / "policy.onnx")
    for rows in (1, 5):
        exported = OnnxPolicy(tmp_path / "policy.onnx", rows)
        assert list(exported.feed) == ["obs"]
        for _ in range(2):
            np.testing.assert_allclose(exported.act([{"obs": [14]}] * rows)["action"], [[7.3106]] * rows, atol=1e-4)


@pytest.mark.slow
def test_each_policy_of_a_game_without_its_central_critic(tmp_path):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    policies = ["policies.ones.agents=[agent_0]", "policies.twos.agents=[agent_1]"]
    policies += ["policies.dice.agents=[agent_2]", "policies.dice.algorithm=random"]
    memory = ["model=gru", "model.width=8", "model.max_seq_len=4", "connector=[frame_stack]"]
    train(tmp_path, "env=pettingzoo", "env.central_critic=state", "eval.episodes=0", *policies, *memory)
    assert "Choose with --policy" in command("export", tmp_path, "--output", "one.onnx")
    assert "Did you mean 'twos'" in command("export", tmp_path, "--policy", "two")
    assert command("export", tmp_path) == 0
    exported = {"agent_0": "policy-ones.onnx", "agent_1": "policy-twos.onnx"}
    assert sorted(path.name for path in tmp_path.glob("*.onnx")) == list(exported.values())
    exported = {agent: OnnxPolicy(tmp_path / name, 1) for agent, name in exported.items()}
    assert not [name for name in exported["agent_0"].feed if "central" in name or "critic" in name]
    env, policy = spread.parallel_env(), rltrain.load_policy(tmp_path)
    observations, _ = env.reset(seed=0)
    for t in range(20):
        actions = {agent: policy.act(obs, agent=agent) for agent, obs in observations.items()}
        for agent, one in exported.items():
            feed = {"obs.observation": observations[agent], "first": t == 0, "reward": 0}
            assert one.act([feed])["action"] == actions[agent]
        observations, *_ = env.step(actions)


def test_code_that_cannot_be_traced_is_named_and_leaves_no_file(tmp_path):
    train(tmp_path, *noise("box"), "connector=[branches]")
    message = command("export", tmp_path)
    assert "cannot export" in message and "obs.sum() > 0" in message
    assert not list(tmp_path.glob("*.onnx"))


def test_bad_paths(tmp_path):
    assert "no policy.zip" in command("export", tmp_path)
    assert "must be a .onnx file" in command("export", tmp_path, "--output", "policy.zip")
