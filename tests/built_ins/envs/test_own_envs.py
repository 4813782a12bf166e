"""Envs as people bring them."""

import enum
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text
from pettingzoo import AECEnv

import rltrain
from commands.support import command, weights
from rltrain import UserError
from rltrain_plugins.envs.coercion import as_meant

SMALL = ["runner.num_envs=2", "runner.fragment_length=16", "model.hidden=[8]", "stop.env_steps=64"]


class Plain(gym.Env):
    observation_space, action_space = Box(0, 9, (3,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 5, False, {}

    def observe(self):
        return self.np_random.uniform(0, 9, 3).astype(np.float32)


class Legacy(Plain):
    """As DM Control's envs are through Shimmy."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(np.int32(seed))
        self.t = 0
        return self.observe(), {}


def test_a_random_state_and_int32_seeds_train_and_resume_exactly(train):
    steady = [*SMALL, "runner.num_envs=8", "algorithm.lr_schedule=constant", "eval.episodes=9"]
    whole, half = (train(*steady, f"stop.env_steps={steps}", env=Legacy) for steps in (512, 256))
    rltrain.resume(half.run_dir, ["stop.env_steps=512"], env=Legacy)
    assert torch.equal(weights(whole.run_dir), weights(half.run_dir))


def altered(**members):
    return lambda: type("Mine", (Plain,), members)()


def stepping(change):
    return altered(step=lambda self, action: change(*Plain.step(self, action)))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("limit", [[], ["env.kwargs.max_episode_steps=4"]], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (altered(reset=lambda self: Plain.reset(self)), r"def reset\(self, \*, seed=None, options=None\)"),
        (altered(reset=lambda self, **_: Plain.reset(self)[0]), r"Mine.reset must return \(observation, info\)"),
        (altered(reset=lambda self, **_: None), r"Mine.reset must return \(observation, info\)"),
        (stepping(lambda o, r, a, b, i: (o, r, a, i)), "Mine.step must return .*Split an old `done`"),
        (stepping(lambda *_: None), "Mine.step must return"),
        (stepping(lambda o, r, a, b, i: (o, None, a, b, i)), "Mine.step returned reward=None"),
        (stepping(lambda o, r, a, b, i: (o, [1, 2], a, b, i)), r"Mine.step returned reward=\[1, 2\]"),
        (stepping(lambda o, r, a, b, i: (o, r, a, i, b)), "Mine.step returned truncated={}"),
        (stepping(lambda o, r, a, b, i: (o, r, a, b, None)), "Mine.step returned info=None"),
        (altered(action_space=None), "Mine must set self.action_space"),
    ],
)
def test_a_wrong_call_is_named_with_its_fix(train, env, message, limit):
    with pytest.raises(UserError, match=message):
        train(*SMALL, *limit, env=env)


@pytest.mark.parametrize(
    "change",
    [
        lambda o, r, a, b, i: (o.tolist(), 1, int(a), 0, i),
        lambda o, r, a, b, i: [o.astype(float), np.array([r]), np.array([a]), np.bool_(b), i],
        lambda o, r, a, b, i: (torch.from_numpy(o), torch.tensor(r), torch.tensor(a), b, i),
    ],
)
@pytest.mark.one_in(2)
def test_other_forms_of_the_same_values_give_the_same_run(train, change):
    assert torch.equal(*(weights(train(*SMALL, env=env).run_dir) for env in (Plain, stepping(change))))


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (Box(0, 255, (3,), np.uint8), np.array([-1, 3, 300]), r"obs\[0\] is -1"),
        (Dict(a=Box(0, 255, (2,), np.uint8)), {"a": [3, 300]}, r"obs\['a'\]\[1\] is 300"),
        (Box(0, 9, (2,), np.int32), np.array([1, 0.5]), r"obs\[1\] is 0.5"),
        (Discrete(3), 3, "outside Discrete"),
    ],
)
def test_no_value_changes_on_its_way_in(train, space, obs, message):
    with pytest.raises(UserError, match=message):
        train(*SMALL, env=altered(observation_space=space, observe=lambda self: obs))


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_statistics_is_refused_with_what_to_use(train, wrapper):
    with pytest.raises(UserError, match="normalize=true"):
        train(*SMALL, f"env.wrappers=[{wrapper}]")
    with pytest.raises(UserError, match="normalize=true"):
        train(*SMALL, env=lambda: getattr(gym.wrappers, wrapper)(Plain()))


class Masked(Plain):
    def action_masks(self):
        return [choice == self.t % 3 for choice in range(3)]

    def step(self, action):
        assert action == self.t % 3
        return super().step(action)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_mask_method_is_obeyed(train, algorithm):
    run = train(f"algorithm={algorithm}", *SMALL, "eval.episodes=2", "env.kwargs.max_episode_steps=4", env=Masked)
    policy = rltrain.load_policy(run.run_dir)
    assert [policy.act(np.zeros(3), info={"action_mask": mask}) for mask in np.eye(3)] == [0, 1, 2]


class Gear(enum.Enum):
    low = "l"
    high = "h"


def typed(a: tuple[int, int], b: np.ndarray | None, c: Path, d: Gear, e: int, f: str, size=(1, 1), n=1, x=1, y=0.5):
    pass


def test_arguments_take_the_types_that_the_signature_asks_for():
    given = {
        "a": [1, 2.0],
        "b": [1],
        "c": "p",
        "d": "high",
        "e": 1e3,
        "f": 7,
        "size": [8, 8],
        "n": 1e4,
        "x": 2.0,
        "y": 1,
    }
    meant = [(1, 2), np.array([1]), Path("p"), Gear.high, 1000, "7", (8, 8), 10_000, 2.0, 1.0]
    assert repr(list(as_meant(typed, given).values())) == repr(meant)
    assert repr(as_meant(typed, {"e": "1e3", "f": "7", "y": "9.81"})) == repr({"e": 1000, "f": "7", "y": 9.81})
    assert as_meant(typed, {"e": 1.5}) == {"e": 1.5}
    with pytest.raises(UserError, match="none of low, high"):
        as_meant(typed, {"d": "mid"})


def test_a_wrapper_gets_the_tuple_that_no_override_can_write(train):
    wrappers = "env.wrappers=[{id:ReshapeObservation,kwargs:{shape:[3,1]}}]"
    (module,) = rltrain.load_policy(train(*SMALL, wrappers, env=Plain).run_dir).modules.values()
    assert module.spaces.observation.shape == (3, 1)


LATE = """
import gymnasium as gym

def register_envs():
    gym.register("Late/Pole-v1", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
"""


def test_a_module_that_registers_only_when_asked(train, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    assert train(*SMALL, "eval.episodes=1", f"env.id={tmp_path}/late.py:Late/Pole-v1").eval_return_mean == 3
    with pytest.raises(UserError, match="did not register it"):
        train(f"env.id={tmp_path}/late.py:Late/Other-v1")


def test_text_beside_numbers_is_left_out_with_a_notice(train, warnings):
    space = Dict(image=Box(0, 9, (3,)), mission=Text(9))
    env = altered(observation_space=space, observe=lambda self: {"image": Plain.observe(self), "mission": "go"})
    policy = rltrain.load_policy(train(*SMALL, env=env).run_dir)
    assert policy.act({"image": np.zeros(3), "mission": "go"}) in range(3)
    assert "mission" in warnings[0]


class Secret(gym.Env):
    """One step, which pays the secret whatever the action."""

    observation_space, action_space = Dict(seen=Box(0, 1, (1,)), secret=Box(0, 1, (1,))), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {key: self.np_random.random(1, np.float32) for key in ("seen", "secret")}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.obs["secret"][0]), True, False, {}


@pytest.mark.slow
def test_the_critic_sees_privileged_entries_and_the_actor_and_export_do_not(train):
    import onnxruntime

    run = train(f"env.id={__file__}:Secret", "env.privileged=[secret]", "stop.env_steps=6000", "eval.episodes=2")
    assert run.metrics["explained_variance"] > 0.9
    assert rltrain.load_policy(run.run_dir).act({"seen": [0.5]}) in (0, 1)
    assert command("export", run.run_dir) == 0
    inputs = onnxruntime.InferenceSession(run.run_dir / "policy.onnx").get_inputs()
    assert [entry.name.rpartition(".")[2] for entry in inputs] == ["seen"]


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (Plain, "[a]", "Make it a Dict"),
        (Secret, "[secrt]", "Did you mean 'secret'"),
        (Secret, "[seen,secret]", "fewer"),
    ],
)
def test_wrong_privileged_keys_are_refused(train, env, keys, message):
    with pytest.raises(UserError, match=message):
        train(f"env.privileged={keys}", env=env)


class Folding(AECEnv):
    """The first player folds, and loses, before the second has moved."""

    possible_agents, metadata = ("first", "second"), {}

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return 0

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.rewards, self.terminations = {"first": -1, "second": 1}, dict.fromkeys(self.agents, True)
        self._accumulate_rewards()


def test_an_agent_that_never_moved_is_counted(train):
    run = train("env=pettingzoo", f"env.id={__file__}:Folding", *SMALL, "eval.episodes=8", "eval.opponent=random")
    assert [run.metrics[f"eval_{name}"] for name in ("win_rate", "loss_rate", "return_mean")] == [0.5, 0.5, 0]
