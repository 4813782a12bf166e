import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import rltrain
from probes import Keep, Noise, module_for, sampler_for
from rltrain import UserError
from rltrain.distributions import ActionHead, Categorical, Gaussian, SquashedGaussian
from rltrain.policy.actions import ActionMap
from rltrain.spaces import Flatten, space_from_state, space_to_state
from rltrain.trees import tree_map

NESTED = Tuple([Discrete(3), Tuple([MultiBinary([2, 2]), MultiDiscrete([[2], [3]])])])
VECTOR = Box(-1, 1, (3,))
OBSERVATIONS = [
    Box(-1, 1, ()),
    Box(-1, 1, (2, 3), np.float64),
    Box(0, 9, (3,), np.int32),
    Box(0, 1000, (2,), np.uint16),
    Box(0, 1, (2,), bool),
    Box(0, 255, (12, 12, 3), np.uint8),
    Box(0, 1, (2, 40, 40)),
    Discrete(3, start=2),
    MultiDiscrete([2, 3], start=[1, -1]),
    NESTED,
    Dict({"camera": Box(0, 255, (8, 8), np.uint8), "parts": Tuple([VECTOR, Discrete(2)])}),
]
ACTIONS = [
    Discrete(3, start=-1),
    Box(np.float32([0, -1]), np.float32([10, 3])),
    Box(-np.inf, np.inf, (2, 2)),
    Box(0, np.inf, (1,)),
    Box(0.1, 0.7, (), np.float64),
    Box(0, 5, (2,), np.int64),
    MultiBinary(3),
    NESTED,
    Dict({"move": VECTOR, "tool": Discrete(4)}),
]
SHORT = ["runner.num_envs=2", "runner.fragment_length=16", "algorithm.epochs=1", "stop.env_steps=64"]


def batch_of(value):
    return tree_map(lambda leaf: torch.as_tensor(np.asarray(leaf)[None]), value)


@pytest.mark.parametrize("connectors", ["[]", "[prev_action_reward,frame_stack,normalize_obs]"])
@pytest.mark.parametrize(
    ("observation", "action"),
    [(space, Discrete(2)) for space in OBSERVATIONS] + [(VECTOR, a) for a in ACTIONS],
    ids=str,
)
@pytest.mark.one_in(20)
def test_every_space_trains_saves_and_acts(train, observation, action, connectors):
    small = ["model.image_features=8", "model.channels=[4,4]", "eval.episodes=1"]
    result = train(*SHORT, *small, f"connector={connectors}", env=partial(Noise, observation, action))
    policy = rltrain.load_policy(result.run_dir)
    for _ in range(3):
        assert action.contains(policy.act(observation.sample(), reward=0.0))


@pytest.mark.parametrize("space", OBSERVATIONS + ACTIONS, ids=str)
def test_a_saved_space_is_the_same_space(space):
    assert space_from_state(space_to_state(space)) == space


def test_images_get_convolutions_unless_the_mlp_is_chosen():
    def convolves(space, *overrides):
        module, _ = module_for(partial(Noise, space, Discrete(2)), *overrides)
        return any(isinstance(layer, torch.nn.Conv2d) for layer in module.modules())

    image = Box(0, 255, (84, 84, 3), np.uint8)
    assert convolves(image)
    assert convolves(Dict({"a": image, "b": VECTOR}), "connector=[frame_stack,normalize_obs]")
    assert convolves(Box(0, 255, (84, 84), np.uint8), "connector=[normalize_obs]")
    assert not convolves(image, "model=mlp")
    assert not convolves(Box(-1, 1, (17,)), "connector=[frame_stack]", "connector.frame_stack.frames=8")


def test_discrete_start():
    assert ActionMap(Discrete(3, start=-1)).to_env(torch.arange(3)).tolist() == [-1, 0, 1]
    assert Flatten(Discrete(3, start=2))(torch.tensor([4])).tolist() == [[0, 0, 1]]


def test_dict_order_is_the_spaces():
    flatten = Flatten(Dict(a=Box(0, 1, (1,)), b=Discrete(2)))
    for value in ({"b": 1, "a": [0.5]}, {"a": [0.5], "b": 1}):
        assert flatten(batch_of(value)).tolist() == [[0.5, 0, 1]]


def test_nested_actions_have_the_uniform_log_probability():
    head = ActionHead(NESTED)
    distribution = head(torch.zeros(1, head.width))
    assert distribution.log_prob(distribution.sample(torch.rand(1, head.noise_width))).item() == pytest.approx(
        -math.log(288)
    )
    assert distribution.entropy().item() == pytest.approx(math.log(288))
    assert Flatten(NESTED).width == 12


def test_asymmetric_bounds():
    actions = ActionMap(ACTIONS[1])
    assert actions.to_env(torch.tensor([[-1, 0], [0.5, 1], [-3, 3]])).tolist() == [[0, 1], [7.5, 3], [0, 3]]
    assert actions.from_env(torch.tensor([[7.5, 3]])).tolist() == [[0.5, 1]]


def test_an_algorithm_that_needs_bounds_refuses_a_box_without(train):
    with pytest.raises(UserError, match=r"algorithm=sac takes .*Box\(-inf, inf.*Use algorithm=ppo"):
        train("algorithm=sac", env=partial(Noise, VECTOR, Box(-np.inf, np.inf, (1,))))


def test_an_unsupported_space_is_named(train):
    with pytest.raises(UserError, match=r"observation space holds Text.*Box, Discrete"):
        train(env=partial(Noise, Dict({"mission": Text(5)}), Discrete(2)))


def test_masked_policy():
    logits = torch.tensor([[1.0, 2, 3]], requires_grad=True)
    distribution = Categorical(logits, torch.tensor([[True, False, True]]))
    assert distribution.log_probs.exp()[0].tolist() == pytest.approx([0.1192, 0, 0.8808], abs=1e-4)
    assert distribution.entropy().item() == pytest.approx(0.3653, abs=1e-4)
    assert torch.autograd.grad(distribution.entropy(), logits)[0].isfinite().all()

    torch.manual_seed(0)
    legal, noise = torch.arange(1400) % 2 == 0, torch.rand(500, 1400)
    noise[0], noise[1] = ~legal * (1 - 2.0**-24), 0  # the extremes of a draw
    assert legal[Categorical(torch.randn(500, 1400) * 30, legal).sample(noise)].all()


def test_draws_follow_their_distributions():
    torch.manual_seed(0)
    choices = Categorical(torch.tensor([0.1, 0.3, 0.6]).log().expand(40_000, 3)).sample(torch.rand(40_000, 3))
    assert (choices.bincount() / 40_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.01)

    mean, log_std = torch.full((40_000, 1), 0.3), torch.tensor([-0.5])
    gaussian, reference = Gaussian(mean, log_std), torch.distributions.Normal(mean, log_std.exp())
    draws = gaussian.sample(torch.cat([torch.tensor([[0], [1 - 2.0**-24]]), torch.rand(39_998, 1)]))
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((0.3, math.exp(-0.5)), abs=0.01)
    torch.testing.assert_close(gaussian.log_prob(draws), reference.log_prob(draws)[:, 0])
    torch.testing.assert_close(gaussian.entropy(), reference.entropy()[:, 0])

    squashed = SquashedGaussian(torch.cat([mean, log_std.expand_as(mean)], dim=1))
    draws, log_probs = squashed.sample_with_log_prob(torch.randn(40_000, 1).clamp(-2.5, 2.5))
    reference = torch.distributions.TransformedDistribution(reference, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_probs, reference.log_prob(draws)[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(log_probs, squashed.log_prob(draws), atol=1e-4, rtol=0)


class Guarded(gym.Env):
    """One action of five is legal, and any other is an error."""

    def __init__(self, where):
        self.where, self.action_space = where, Discrete(5)
        self.observation_space = Dict({"x": VECTOR, "action_mask": MultiBinary(5)}) if where == "obs" else VECTOR

    def observe(self):
        self.mask, x = np.eye(5, dtype=np.int8)[self.np_random.integers(5)], np.zeros(3, np.float32)
        return ({"x": x, "action_mask": self.mask}, {}) if self.where == "obs" else (x, {"action_mask": self.mask})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[action]
        obs, info = self.observe()
        return obs, 1.0, self.np_random.random() < 0.2, False, info


@pytest.mark.one_in(3)
@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_masks_hold_in_training_evaluation_and_after_loading(train, algorithm, where):
    short = SHORT if algorithm == "ppo" else ["algorithm.learning_starts=10", "stop.env_steps=40", "model.hidden=[8]"]
    overrides = [f"algorithm={algorithm}", *short, "connector=[normalize_obs,frame_stack]", "eval.episodes=2"]
    result = train(*overrides, env=partial(Guarded, where))
    policy, env = rltrain.load_policy(result.run_dir), Guarded(where)
    obs, info = env.reset(seed=0)
    for _ in range(10):
        obs, _, _, _, info = env.step(policy.act(obs, info=info))
    assert result.updates > 0
    if where == "info":
        with pytest.raises(UserError, match="Pass the info"):
            policy.act(obs)


def test_a_mask_covers_each_part_of_a_mixed_action():
    head = ActionHead(Dict({"a": MultiDiscrete([2, 3]), "b": VECTOR, "c": Discrete(2)}))
    mask = torch.tensor([[0, 1, 0, 0, 1, 1, 0]], dtype=torch.bool).expand(50, -1)
    actions = head(torch.zeros(50, head.width), mask).sample(torch.rand(50, head.noise_width))
    assert actions["a"].tolist() == [[1, 2]] * 50
    assert actions["c"].tolist() == [0] * 50


def test_stored_actions_are_unclipped_and_sent_ones_are_not():
    module, source = module_for(partial(Noise, VECTOR, Box(0, 10, (1,))))
    sampler = sampler_for(module, source, num_envs=1)
    episodes = sampler.sample(50).episodes["default"]
    stored = episodes.columns["actions"][episodes.step_rows]
    assert np.abs(stored).max() > 1
    np.testing.assert_allclose(sampler.envs.envs[0].received, np.clip(5 + 5 * stored, 0, 10), atol=1e-5)


def test_a_float64_observation_trains_a_float32_model(train):
    keep, space = Keep(), Box(-1, 1, (2,), np.float64)
    train(*SHORT, env=partial(Noise, space, Discrete(2)), callbacks=[keep])
    assert {weight.dtype for weight in keep.module.parameters()} == {torch.float32}
    assert keep.module.spaces.observation.dtype == np.float64
