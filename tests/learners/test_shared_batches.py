"""Learners on parts of a batch do what one does on the whole."""

import contextlib
import tempfile

import gymnasium as gym
import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from learners.forking import Forks
from probes import module_for, sampler_for
from rltrain import Accelerator, Adam, Loss, Phase, masked_mean
from rltrain.accelerate import FusedStep
from rltrain.accelerate.peers import Peers
from rltrain.accelerate.pooling import Exchange
from rltrain.training.learner import Learner
from rltrain.trees import tree_map


def together(works):
    """Call each `work()` as a learner. Returns their results, and the number of exchanges."""
    forks, exchanges = Forks(), []

    def run(rank, *_):
        with contextlib.closing(peers := Peers(rank, len(works))):
            peers.connect(dist.FileStore(f"{folder}/store"), forks.address)
            peers.mean = lambda values, mean=peers.mean: exchanges.append(len(values)) or mean(values)
            with Exchange(peers).serving():
                return peers.gather(works[rank]())

    with tempfile.TemporaryDirectory() as folder:
        try:
            forks.start(run, len(works))
            return run(0), len(exchanges)
        finally:
            forks.close(0)


def accelerator_for(mode):
    accelerator = Accelerator(compile=mode != "eager", strict=True)
    accelerator.interpret = mode == "recorded"
    return accelerator


def part(batch, rank, learners):
    return tree_map(lambda values: values.chunk(learners)[rank], batch)


@pytest.mark.parametrize("mode", ["eager", "recorded", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("algorithm", "exchanges"),
    [
        ("algorithm=ppo algorithm.max_grad_norm=0.05 algorithm.entropy_weight=0.1", 4 * 4),
        ("algorithm=sac algorithm.max_grad_norm=0.05", 4 * 3),
        ("algorithm=td3", 4 * 2 + 2),
    ],
)
@pytest.mark.one_in(6)
def test_two_learners_on_halves_give_the_weights_of_one(algorithm, exchanges, mode):
    overrides = f"{algorithm} model.hidden=[16] algorithm.batch_size=32".split()
    one, source = module_for(lambda: gym.make("Pendulum-v1"), *overrides)
    two = [module_for(lambda: gym.make("Pendulum-v1"), *overrides, accelerator=accelerator_for(mode))[0] for _ in "ab"]
    learner, episodes = Learner(one), sampler_for(one, source, num_envs=4).sample(40).episodes["default"]
    learner.process(episodes)
    learner.store(episodes, logged=False)
    # The halves have unlike numbers of real rows, and in the last batch one has none.
    real = [(16, 16), (16, 3), (5, 11), (0, 9)]
    masks = [torch.cat([torch.arange(16) < count for count in counts]).float() for counts in real]
    batches = [learner.buffer.sample() | {"mask": mask} for mask in masks]
    start = parameters_to_vector(one.parameters()).clone()

    def learn(module, rank, learners):
        module.setup.share = rank, learners
        for batch in batches:
            module.algorithm.update(part(batch, rank, learners))
        return parameters_to_vector(module.parameters()).detach(), module.algorithm.step.take_metrics()

    weights, metrics = learn(one, 0, 1)
    (first, second), made = together([lambda rank=rank: learn(two[rank], rank, 2) for rank in (0, 1)])
    assert torch.equal(first[0], second[0])
    assert first[1] == second[1] == pytest.approx(metrics, rel=1e-4, abs=1e-6)
    assert (first[0] - weights).norm() < 1e-3 * (weights - start).norm()
    assert made == exchanges or mode != "eager"  # a call that is recorded is made twice


def whitened(y, x, mask):
    return (y * (x - x.mean()) / (x.std() + 1e-8)).mean()


def through_statistics(y, x, mask):
    centred = y - masked_mean(y, mask)
    return masked_mean((centred / masked_mean(centred.square(), mask).sqrt() - x).square(), mask)


def of_two_masks(y, x, mask):
    return 2 * masked_mean(y.square(), mask) - (y * (x > 0)).sum() / (x > 0).sum().clamp(min=1) / 3 + 1


def balanced(y, x, mask):
    """As TD3+BC weighs its terms."""
    return -y.mean() / y.abs().mean().detach() + masked_mean(y, mask) * masked_mean(x * y, mask) + y.var(correction=0)


def added_in_place(y, x, mask):
    total = masked_mean(y * x, mask)
    total.add_(torch.stack([y.mean(), (x * y).mean()]).exp().sum())
    return total


class Descent:
    """Unlike Adam, it shows a gradient's size."""

    def __init__(self, weights):
        self.weights = weights

    def step(self, gradients):
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.sub_(0.1 * gradient)

    state_dict = load_state_dict = dict


@pytest.mark.parametrize("loss", [whitened, through_statistics, of_two_masks, balanced, added_in_place])
@pytest.mark.parametrize("modes", ["recorded recorded recorded", "recorded eager"])
@pytest.mark.one_in(4)
def test_means_in_a_loss_are_those_of_the_whole_batch(loss, modes):
    random, modes = torch.Generator().manual_seed(0), modes.split()
    columns = [torch.randn(3, 12, *shape, generator=random) for shape in ([4], [], [])]
    batches = [{"in": a, "x": x, "mask": (m > -0.5).float()} for a, x, m in zip(*columns, strict=True)]

    def learn(mode, rank, learners):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 4))
        phase = Phase("own", lambda b: Loss(loss(b["in"] @ weight, b["x"], b["mask"])), [Descent([weight])])
        step = FusedStep([phase], accelerator_for(mode))
        for batch in batches:
            step(part(batch, rank, learners))
        return torch.cat([weight.detach(), torch.tensor([step.take_metrics()["own_loss"]])])

    results, _ = together([lambda rank=rank: learn(modes[rank], rank, len(modes)) for rank in range(len(modes))])
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], learn("eager", 0, 1))


def test_a_large_gradient_is_clipped_after_it_is_averaged():
    def learn(sign):
        weight = torch.nn.Parameter(torch.zeros(20_000))
        adam = Adam([weight], lr=1.0, max_grad_norm=1.0)
        FusedStep([Phase("own", lambda b: Loss((b["x"] @ weight).mean()), [adam])], accelerator_for("eager"))(
            {"x": torch.full((1, 20_000), sign)}
        )
        return adam.mean.norm().item() / 0.1

    # Clipped first, these two would cancel.
    assert together([lambda: learn(3.0), lambda: learn(-1.0)])[0] == pytest.approx([1, 1], rel=1e-3)
