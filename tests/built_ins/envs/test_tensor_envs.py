"""Envs that are tensor functions."""

import dataclasses
import math
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import rltrain
import stand_in_gpu
from commands.support import command, weights
from probes import config_of, sampler_for
from rltrain import UserError
from rltrain.trees import as_arrays, leaves
from rltrain_plugins import tensor_envs
from rltrain_plugins.algorithms.ppo import PPO

PROBES = Path(__file__).with_name("tensor_probes.py")
LADDER, SHIPPED = f"env.id={PROBES}:Ladder", "env.id=rltrain_plugins.tensor_envs:"
SMALL = ["runner.num_envs=4", "runner.fragment_length=8", "model.hidden=[8]", "algorithm.batch_size=16"]
STEADY = {
    "ppo": ["algorithm.lr_schedule=constant", "algorithm.noise_hold_steps=64"],
    "dqn": ["algorithm.learning_starts=16", "algorithm.epsilon_steps=50", "algorithm.lr_schedule=constant"],
    "sac": ["algorithm.learning_starts=16", "algorithm.noise_hold=1", "algorithm.lr_schedule=constant"],
}


@pytest.mark.parametrize(
    ("ours", "name"), [(tensor_envs.CartPole, "CartPole-v1"), (tensor_envs.Pendulum, "Pendulum-v1")]
)
def test_the_shipped_envs_match_gymnasium_s_step_by_step(ours, name):
    env, theirs, ends = rltrain.as_gymnasium(ours), gym.make(name), 0
    assert (env.observation_space, env.action_space) == (theirs.observation_space, theirs.action_space)
    starts = np.array([[one.reset(seed=seed)[0] for seed in range(300)] for one in (env, theirs)])
    for statistic in (np.min, np.max, np.std):
        assert statistic(starts[0], axis=0) == pytest.approx(statistic(starts[1], axis=0), rel=0.15)
    env.action_space.seed(0)
    for _ in range(600):
        env.unwrapped.state = torch.tensor(theirs.unwrapped.state, dtype=torch.float32)
        action = env.action_space.sample()
        (obs, reward, *flags, _), expected = env.step(action), theirs.step(action)
        assert [*obs, reward] == pytest.approx([*expected[0], expected[1]], abs=1e-4)
        assert flags == list(expected[2:4])
        if any(flags):
            ends += 1
            env.reset(), theirs.reset()
    assert ends >= 3 and ours.max_episode_steps == theirs.spec.max_episode_steps


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["CartPole", "Pendulum", "StockControl"])
def test_as_gymnasium_passes_gymnasium_s_own_check(name):
    check_env(env := rltrain.as_gymnasium(getattr(tensor_envs, name)()).unwrapped, skip_render_check=True)
    assert env.reset(seed=0)[0] in env.observation_space


def test_stock_control_by_arithmetic():
    env, noise = tensor_envs.StockControl(), torch.full((16,), 1 - math.exp(-2.5))  # 2.5 times the forecast of 400
    state, reward, _ = env.step(env.reset(torch.zeros(16)), torch.tensor([100.0]), noise)
    assert reward == pytest.approx(50 * 800 - 30 * 100 - 10 * 200, rel=1e-5)
    assert (state["stock"], state["due"].tolist()) == (0, [400, 100])


class OnlySteps:
    """Hides `advance`, so that a sampler takes its ordinary path."""

    def __init__(self, source):
        self.source, self.name = source, source.name

    def make(self, request):
        self.envs = self.source.make(request)
        self.reset, self.step, self.turn_based = self.envs.reset, self.envs.step, False
        return self

    env_steps = property(lambda self: self.envs.env_steps)


def policy_and_source(*overrides, accelerator=None):
    config = config_of(LADDER, *overrides)
    source = config.env.build(None)
    spaces = source.agents()[None]
    return rltrain.PolicyModule("default", config, spaces, accelerator or rltrain.Accelerator(compile=False)), source


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    parts=st.sampled_from(["seed=1", "connector=[frame_stack,prev_action_reward]", "model=gru"]),
    num_envs=st.integers(1, 4),
    horizon=st.none() | st.integers(1, 3),
    soft=st.booleans(),
    fragments=st.lists(st.integers(1, 7), min_size=2, max_size=4),
)
def test_whole_fragments_equal_those_of_single_steps(parts, num_envs, horizon, soft, fragments):
    module, source = policy_and_source(parts, "normalize=false")
    how = {"num_envs": num_envs, "horizon": horizon, "soft_horizon": soft and bool(horizon)}
    samplers = [sampler_for(module, one, **how) for one in (source, OnlySteps(source))]
    for ticks in fragments:
        found, expected = (sampler.sample(ticks) for sampler in samplers)
        np.testing.assert_equal(*(described(sample) for sample in (found, expected)))


def described(sample):
    episodes = sample.episodes["default"]
    columns = as_arrays(episodes.columns)
    steps = {name: [leaf[episodes.step_rows] for leaf in leaves(column)] for name, column in columns.items()}
    ended = sorted(
        zip(*(sample.finished.get("default", {}).get(key, ()) for key in ("id", "return", "length")), strict=True)
    )
    return dataclasses.asdict(dataclasses.replace(episodes, columns={})), columns["obs"], steps, ended, sample.env_steps


def test_episodes_are_those_of_the_env_s_rules():
    episodes = sampler_for(*policy_and_source(), num_envs=5).sample(30).episodes["default"]
    obs, whole = episodes.columns["obs"], np.flatnonzero(episodes.terminated | episodes.truncated)
    tops = obs["top"][episodes.starts[whole], 0]
    assert set(tops) == {1, 2, 3, 4, 5, 6}
    assert (
        episodes.lengths[whole].tolist() == obs["rung"][episodes.last_rows[whole]].tolist() == tops.clip(max=4).tolist()
    )
    assert episodes.terminated[whole].tolist() == (tops <= 4).tolist() == (~episodes.truncated[whole]).tolist()
    assert episodes.returns()[whole].tolist() == [n * (n + 1) / 2 for n in tops.clip(max=4)]


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
@pytest.mark.one_in(2)
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(train, terminates, value):
    given = [f"env.id={PROBES}:Steady", f"env.kwargs.terminates={terminates}", "algorithm.gamma=0.5", "normalize=false"]
    run = train(*given, *SMALL, "algorithm.lr=0.02", "stop.env_steps=640")
    ppo = rltrain.load_policy(run.run_dir).modules["default"].algorithm
    assert ppo.critic(ppo.critic_encoder(rltrain.Observations(torch.ones(1, 1), None))).item() == pytest.approx(
        value, abs=0.05
    )


class Promote(rltrain.Callback):
    def on_iteration_end(self, run):
        if run.iterations == 1:
            run.call_envs("promote", 0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "overrides",
    [
        [LADDER, "connector=[frame_stack,prev_action_reward]", "model=lstm", "model.max_seq_len=4", "compile=true"],
        [LADDER, "algorithm=dqn", "buffer=prioritized"],
        [f"{SHIPPED}StockControl", "env.privileged=[forecast]"],
        [f"{SHIPPED}Pendulum", "algorithm=sac", "compile=true"],
    ],
    ids=["memory", "dqn", "privileged", "sac"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(train, overrides):
    name = next((item[10:] for item in overrides if item.startswith("algorithm=")), "ppo")
    callbacks, common = [Promote()] * (LADDER in overrides), [*SMALL, *overrides, *STEADY[name], "algorithm.gamma=0.9"]
    common += ["buffer.beta_schedule=constant"] * (name == "dqn")
    whole, half = (train(*common, f"stop.env_steps={steps}", callbacks=callbacks) for steps in (128, 64))
    resumed = rltrain.resume(half.run_dir, ["stop.env_steps=128"], callbacks=callbacks)
    assert torch.equal(weights(whole.run_dir), weights(half.run_dir))
    assert resumed.metrics.get("episode_return_mean") == whole.metrics.get("episode_return_mean")


def test_the_compiled_tick_equals_the_eager_one_and_follows_a_curriculum(warnings):
    samplers = [
        sampler_for(*policy_and_source(accelerator=rltrain.Accelerator(compile=compile, strict=True)), num_envs=3)
        for compile in (True, False)
    ]
    for _ in range(2):
        found, expected = (described(sampler.sample(9)) for sampler in samplers)
        assert found[2].pop("logp")[0] == pytest.approx(expected[2].pop("logp")[0], abs=1e-5)
        np.testing.assert_equal(found, expected)
        for sampler in samplers:
            sampler.envs.env.table["pay"] *= 2
    assert warnings == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("branch", r"probes.py:\d+ cannot be batched: `state = state if action.*\n.*torch.where"),
        ("math", r"probes.py:\d+ cannot be batched: .*math.cos.*\n.*torch's functions"),
        ("numpy", r"probes.py:\d+ cannot be batched: .*np.cos"),
        ("list", r"probes.py:\d+ cannot be batched: .*\n.*torch.stack"),
        ("write", r"probes.py:\d+ cannot be batched: .*\n.*not by writing"),
        ("torch_random", r"probes.py:\d+ cannot be batched: .*\n.*`noise`"),
        ("python_random", r"probes.py:\d+ .*random.random"),
        ("numpy_random", r"probes.py:\d+ .*np.random.rand"),
        ("attribute", r"probes.py:\d+ changes `count`"),
        ("tensor_attribute", r"probes.py:\d+ changes `total`"),
        ("shape", r"state in the shape \[2\], and that of reset is \[1\]"),
        ("five", r"must return \(state, reward, terminated\)"),
        ("nan", "returned a NaN or infinite observation"),
    ],
)
def test_what_cannot_be_batched_is_named(train, fault, message):
    with pytest.raises(UserError, match=message):
        train(
            f"env.id={PROBES}:Faulty",
            f"env.kwargs={{fault:'{fault}',max_episode_steps:3}}",
            *SMALL,
            "stop.env_steps=32",
        )


INDEX = st.sampled_from(["i", "j", "1", ":", "1:", "None", "..."])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(INDEX, min_size=1, max_size=3).filter(lambda parts: parts.count("...") < 2))
def test_a_batch_of_indices_picks_and_writes_as_each_does_alone(parts):
    names = {}
    index = ", ".join(parts)
    exec(f"def f(t, i, j):\n t = t.clone()\n got = t[{index}] + 0\n t[{index}] = -1\n return got, t", names)
    arguments = torch.arange(54.0).view(2, 3, 3, 3), torch.tensor([0, 2]), torch.tensor([-1, 1])
    alone = [torch.stack(results) for results in zip(*map(names["f"], *arguments, strict=True), strict=True)]
    assert all(map(torch.equal, rltrain.Batched(names["f"])(*arguments), alone, strict=True))


@pytest.mark.usefixtures("scratch")
@pytest.mark.slow
def test_every_command_takes_a_tensor_env():
    env = [f"{SHIPPED}CartPole", "env.kwargs.max_episode_steps=5"]
    assert command("check", *env, "--steps=200") == 0
    workers = ["runner=subprocess", "runner.workers=2"]
    assert command(*env, *workers, *SMALL, "compile=false", "stop.env_steps=32", "hydra.run.dir=run") == 0
    assert command("eval", "run", "--episodes=2", "--video") == command("export", "run") == 0
    assert len(list(imageio.imiter("run/video.mp4"))) == 5
    assert command("record", "run", "--episodes=3", "--output=data") == 0
    assert rltrain.read_dataset("data").returns().tolist() == [5, 5, 5]


def test_gymnasium_s_wrappers_apply_and_infos_are_refused(train):
    given = [f"{SHIPPED}CartPole", "env.kwargs.max_episode_steps=4", *SMALL, "stop.env_steps=32", "eval.episodes=2"]
    assert train(*given, "env.wrappers=[{id:ClipReward,kwargs:{max_reward:0.5}}]").eval_return_mean == 2
    with pytest.raises(UserError, match="has no infos"):
        train(*given, "metrics.info.cost=sum")


class Downloads(TorchDispatchMode):
    """The number of values in each copy from a GPU to the host."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in stand_in_gpu._COPIES:
            for target, source in zip(*map(stand_in_gpu._tensors, args[:2]), strict=True):
                if isinstance(stand_in_gpu._place(source), int) and not isinstance(stand_in_gpu._place(target), int):
                    self.sizes.append(source.numel())
        return func(*args, **(kwargs or {}))


class Watching(rltrain.Callback):
    """Watches the third iteration."""

    def on_iteration_end(self, run):
        if run.iterations == 2:
            self.downloads = Downloads().__enter__()
        elif run.iterations == 3:
            self.downloads.__exit__(None, None, None)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [[], ["connector=[frame_stack,clip_reward]", "model=gru", "model.max_seq_len=4"]])
def test_on_a_gpu_ppo_s_fragments_stay_there(train, stand_in, parts):
    given = [LADDER, *SMALL, *parts, "runner.fragment_length=32", "algorithm.epochs=1", "stop.env_steps=384"]
    given += ["algorithm.batch_size=128", "compile=auto"]
    on_gpu = train(*given, "device=cuda:1", callbacks=[watching := Watching()])
    # Only rewards, the two flags and the values come to the host, once each.
    assert len([size for size in watching.downloads.sizes if size >= 128]) == 4
    assert len(watching.downloads.sizes) < 32
    assert stand_in.complaints == [] and stand_in.used == {1}
    assert weights(on_gpu.run_dir).tolist() == pytest.approx(weights(train(*given).run_dir).tolist(), abs=1e-4)


class ReadsArrays(PPO):
    def process(self, episodes):
        assert all(type(leaf) is np.ndarray for leaf in leaves(episodes.columns))
        super().process(episodes)


@pytest.mark.parametrize("name", [f"{__name__}:ReadsArrays", "dqn"])
@pytest.mark.one_in(2)
def test_on_a_gpu_other_parts_get_arrays_and_resume(train, stand_in, name):
    given = [LADDER, f"algorithm={name}", *SMALL, *STEADY.get(name, STEADY["ppo"]), "device=cuda", "eval.episodes=2"]
    whole, half = (train(*given, f"stop.env_steps={steps}") for steps in (64, 32))
    rltrain.resume(half.run_dir, ["stop.env_steps=64"])
    assert torch.equal(weights(whole.run_dir), weights(half.run_dir))
