import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rltrain
from probes import Counter, Keep, Noise, module_for, sampler_for
from rltrain import Connector, UserError, View
from rltrain.training.learner import Learner
from rltrain.trees import leaves

PLUGIN = f"plugins=[{__file__}]"


class Sparse(Connector):
    """Reads scattered shifts of several columns."""

    views = {
        "obs": View("obs"),
        "rewards": View("rewards", [-3, -1]),
        "speed": View("infos.speed", -1),
        "logp": View("logp", -2),
    }

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.observation_space = Dict({"obs": setup.observation_space, "extra": Box(-np.inf, np.inf, (4,))})

    def forward(self, obs, rewards, speed, logp):
        return {"obs": obs, "extra": torch.cat([rewards.float(), speed[:, None], logp[:, None]], dim=1)}


class Shaping(Connector):
    chunk_views = [View("obs", 1), View("infos", 1)]

    def process(self, episodes):
        rewards = episodes.learning_rewards.copy()
        rewards[episodes.step_rows] += 10 * episodes.view(View("obs", 1))[:, 1]
        rewards[episodes.step_rows] += [100 * info["t"] for info in episodes.view(View("infos", 1))]
        episodes.learning_rewards = rewards


class Peeking(Connector):
    views = {"obs": View("obs", 1)}

    def forward(self, obs):
        return obs


class Mirror(Connector):
    def to_env(self, actions):
        return -actions


@rltrain.hookimpl
def rltrain_register(register):
    for connector in (Sparse, Shaping, Peeking, Mirror):
        register("connector", connector.__name__.lower(), connector)


def flat(values):
    return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in leaves(values)], dim=1)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.one_in(8)
def test_learning_sees_what_acting_saw(seed):
    rng = np.random.default_rng(seed)
    names = rng.permutation(["normalize_obs", "frame_stack", "prev_action_reward", "sparse"])[: rng.integers(1, 5)]
    space = Dict({"x": Box(-5, 9, (2,)), "k": Discrete(3, start=1)}) if seed % 2 else Box(0, 255, (2,), np.uint8)
    env = partial(Noise, space, Box(-2, 2, (2,)) if seed % 3 else Discrete(3))
    module, source = module_for(
        env, PLUGIN, f"connector=[{','.join(names)}]", "algorithm.batch_size=32", f"normalize={seed % 5 > 0}"
    )
    learner, acted, act = Learner(module), [], module.algorithm.act
    sampler = sampler_for(module, source, num_envs=3, horizon=4 if seed % 4 == 0 else None, soft_horizon=seed % 4 == 0)
    module.algorithm.act = lambda obs, noise: acted.append(flat(obs.values)) or act(obs, noise)
    learner.process(sampler.sample(3).episodes["default"])  # the first steps are taken before there are statistics

    for ticks in rng.integers(1, 8, 6):
        acted.clear()
        episodes = sampler.sample(ticks).episodes["default"]
        learner.process(episodes)
        learner.buffer.add(episodes)
        raw = learner.buffer.sample()
        batch, real = module.batches.prepare(raw), raw["mask"] > 0
        in_order = flat(batch["obs"].values)[real][raw["index"][real].argsort()]
        assert torch.equal(in_order, torch.stack(acted, dim=1).flatten(0, 1))
        assert module.measure(raw)["kl"] == pytest.approx(0, abs=1e-6)  # so the first ratio is 1
        learner.update(raw)
        learner.observe(episodes)


def model_inputs(module, observations, rewards=None):
    seen, act = [], module.algorithm.act
    policy = rltrain.Policy({"default": module}, {None: "default"})
    assert module.columns
    module.algorithm.act = lambda obs, noise: seen.append(obs.values) or act(obs, noise)
    actions = [policy.act(obs, reward=reward) for obs, reward in zip(observations, rewards or [0] * 9, strict=False)]
    return seen, actions, policy


def test_the_order_of_the_list_is_the_order_of_the_work():
    env = partial(Noise, Box(0, 255, (1,), np.uint8), Discrete(2))
    results = {}
    for order in ("normalize_obs,frame_stack", "frame_stack,normalize_obs"):
        module, _ = module_for(env, f"connector=[{order}]", "connector.frame_stack.frames=3")
        moments = module.pipeline.connectors[order.startswith("frame")].moments
        moments.add(torch.tensor([50.0, 150.0]).view(2, *[1] * moments.mean.ndim).expand(2, *moments.mean.shape))
        results[order] = model_inputs(module, np.uint8([[25], [200]]))[0][1].flatten().tolist()
    assert results["normalize_obs,frame_stack"] == pytest.approx([0, -1.5, 2])
    assert results["frame_stack,normalize_obs"] == pytest.approx([-2, -1.5, 2])


def test_previous_action_and_reward_start_as_zeros_after_each_reset():
    module, _ = module_for(Counter, "connector=[prev_action_reward]")
    seen, actions, policy = model_inputs(module, np.zeros((2, 2), np.float32), [None, 7.0])
    policy.reset()
    policy.act(np.zeros(2, np.float32), reward=9.0)
    assert [obs["previous"][0].tolist() for obs in seen] == [[0] * 4, [*np.eye(3)[actions[0]], 7], [0] * 4]
    with pytest.raises(UserError, match="reward=reward"):
        policy.act(np.zeros(2, np.float32))


def test_statistics_are_those_of_all_steps_so_far():
    module, source = module_for(partial(Noise, Box(3, 9, (2,)), Discrete(2)), "connector=[normalize_obs,frame_stack]")
    sampler, learner, seen = sampler_for(module, source, num_envs=3), Learner(module), []
    for ticks in (1, 9, 4):
        episodes = sampler.sample(ticks).episodes["default"]
        learner.observe(episodes)
        seen += list(episodes.view(View("obs")))
    moments = module.pipeline.connectors[0].moments
    assert moments.count == 42
    np.testing.assert_allclose(moments.mean, np.mean(seen, axis=0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, np.var(seen, axis=0), rtol=1e-5)


def test_the_normaliser_travels_with_the_policy(train):
    class Pin(Keep):
        def on_iteration_end(self, run):
            moments = self.module.pipeline.connectors[0].moments
            moments.count.zero_()
            moments.add(torch.tensor([[8.0], [12.0]]))

    pin = Pin()
    env = partial(Noise, Box(0, 20, (1,)), Discrete(2))
    result = train("connector=[normalize_obs]", "stop.env_steps=1", "eval.episodes=3", env=env, callbacks=[pin])
    assert pin.module.pipeline.connectors[0].moments.count == 2
    code = "import rltrain, sys, torch; m = rltrain.load_policy(sys.argv[1]).modules['default']; "
    code += "print(m.pipeline({'obs': torch.tensor([[14.0]])})[0].item())"
    assert float(subprocess.check_output([sys.executable, "-c", code, result.run_dir])) == pytest.approx(2)


def processed(*overrides, ticks=(3,)):
    module, source = module_for(partial(Counter, [(3, "terminated")]), PLUGIN, *overrides)
    sampler = sampler_for(module, source, num_envs=1)
    for count in ticks:
        episodes = sampler.sample(count).episodes["default"]
        module.pipeline.process(episodes)
    rows = episodes.step_rows
    return episodes.learning_rewards[rows].tolist(), episodes.columns["rewards"][rows].tolist(), module


def test_shaping_adds_a_column_and_keeps_the_envs_own():
    assert processed("connector=[shaping]")[:2] == ([111, 222, 333], [1, 2, 3])
    assert processed("connector=[clip_reward,shaping]")[0] == [111, 221, 331]
    assert processed("connector=[shaping,clip_reward]", "connector.clip_reward.limit=200")[0] == [111, 200, 200]


def test_rewards_are_scaled_by_the_spread_of_the_discounted_return():
    shaped, _, _ = processed("connector=[normalize_reward]", "algorithm.gamma=0.5", ticks=(2, 2))
    spread = np.std([1, 2.5, 4.25, 1])
    assert shaped == pytest.approx([3 / spread, 1 / spread])


def test_a_connector_maps_actions_before_they_are_scaled():
    module, _ = module_for(partial(Noise, Box(0, 1, (1,)), Box(0, 10, (1,))), PLUGIN, "connector=[mirror]")
    assert module.pipeline.to_env(torch.tensor([[0.5]])).item() == 2.5


def test_acting_cannot_view_the_future():
    with pytest.raises(UserError, match="not known when acting"):
        module_for(Counter, PLUGIN, "connector=[peeking]")
