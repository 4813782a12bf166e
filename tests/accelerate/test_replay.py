"""A replay must equal eager code bit for bit, since a run may pass from one to the other at any call."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rltrain
from commands.support import weights
from rltrain.accelerate import Accelerator, cpu_library, programs, replay

OPERATIONS = [
    lambda x: x.t().tanh(),
    lambda x: x @ x.t(),
    lambda x: x.clone().mul_(3).clamp_(max=1),
    lambda x: torch.tensor([1.0, 2.0, 3.0]).add_(x[0]) + x,
    lambda x: torch.zeros(3, 3).index_add_(0, x.argmax(1), x),
    lambda x: x + torch.rand_like(x),
    lambda x: x.max(1, keepdim=True).values - x.double().float(),
    lambda x: torch.nn.functional.layer_norm(x, (3,)),
    lambda x: torch.where(x > 0, x, 0.5).flip(0),
    lambda x: x[:, :1].expand(3, 3) + x.t().reshape(9).view(3, 3),
    lambda x: x.sort(0).values.cumsum(1),
    lambda x: torch.ops.aten.threshold_backward(x, x.relu(), 0.5),
]


@pytest.fixture
def replayed(monkeypatch):
    """How often each replay has run."""
    counts, load = [], replay.load

    def counting(*arguments):
        run, number = load(*arguments), len(counts)
        counts.append(0)
        return lambda inputs: (run(inputs), counts.__setitem__(number, counts[number] + 1))

    monkeypatch.setattr(replay, "load", counting)
    return counts


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=5))
def test_any_chain_of_operations_equals_eager(operations):
    def chain(x):
        for operation in operations:
            x = operation(x)
        return x

    step = Accelerator(compile=False, replay_after=0)(chain)
    for seed, x in enumerate(torch.randn(3, 3, 3, generator=torch.Generator().manual_seed(0))):
        results = [(torch.manual_seed(seed), function(x))[1] for function in (chain, step)]
        assert torch.equal(*results)
    assert all(variant._run for variant in step._variants.values())


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss"])
def test_a_loss_is_replayed_with_its_mean_and_no_warning_from_torch(recwarn, replayed, name):
    loss = getattr(torch.nn.functional, name)
    step = Accelerator(compile=False, replay_after=0)(lambda x, y: loss(x, y))
    assert all(torch.equal(step(x, y), loss(x, y)) for x, y in torch.randn(3, 2, 5, 4))
    assert replayed == [3] and not recwarn.list


def test_a_changing_value_is_followed_in_silence(warnings):
    scale, accelerator = {"by": 1.0}, Accelerator(compile=False, replay_after=0)
    step = accelerator(lambda x: x * scale["by"])
    for by in range(9):
        scale["by"] = float(by)
        assert [step(torch.ones(1)).item() for _ in range(2)] == [by, by]
    assert not warnings and not accelerator.changes


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "overrides",
    [
        "model=gru model.max_seq_len=4 model.width=8 algorithm.epochs=1",
        "env.id=rltrain_plugins.tensor_envs:CartPole algorithm.epochs=1",
        "algorithm=xqc env.id=Pendulum-v1 algorithm.learning_starts=32 algorithm.critic_hidden=[8] "
        "algorithm.replay_ratio=0.1 buffer=prioritized",
    ],
)
def test_a_short_default_run_equals_an_eager_one(train, replayed, overrides, monkeypatch):
    monkeypatch.setattr("rltrain.training.assembly.WORTH_A_RECORD", 1)
    run = [*overrides.split(), "model.hidden=[8]", "runner.num_envs=2", "runner.fragment_length=16"]
    run += ["algorithm.batch_size=16", "stop.env_steps=128"]
    eager = train(*run)
    assert not replayed
    assert torch.equal(weights(train(*run, "compile=auto").run_dir), weights(eager.run_dir))
    assert sum(count > 2 for count in replayed) >= 2  # acting and learning


def test_a_loaded_policy_passes_to_a_replay_and_acts_the_same(train, replayed):
    run = train("env.id=Pendulum-v1", "connector=[frame_stack]", "stop.env_steps=1", "algorithm.epochs=1").run_dir
    observations = np.random.default_rng(0).normal(size=(150, 3)).astype(np.float32)
    eager, usual = rltrain.load_policy(run, compile=False), rltrain.load_policy(run)
    for step, obs in enumerate(observations):
        if step == 120:
            eager.reset(), usual.reset()
        assert eager.act(obs) == usual.act(obs)
    assert replayed == [150 - replay.WORTH_A_RECORD]


@pytest.mark.parametrize(("switch", "threads", "compiled"), [(20, 1, 2), (20, 2, 2), (1000, 1, 0)])
@pytest.mark.one_in(2)
def test_what_a_run_switches_to_has_been_compiling_meanwhile(train, monkeypatch, switch, threads, compiled):
    prepared, loaded = set(), []

    def load(program, arguments):
        loaded.append(repr(cpu_library._jobs(program, arguments, torch.get_num_threads())) in prepared)
        return programs.interpret(program, arguments)

    monkeypatch.setattr(cpu_library, "prepare", lambda *job: prepared.add(repr(cpu_library._jobs(*job))))
    monkeypatch.setattr(cpu_library, "load", load)
    monkeypatch.setattr("rltrain.training.assembly.WORTH_A_RECORD", 2)
    monkeypatch.setattr("rltrain.training.session.compile_after", lambda *_: switch)
    small = ["model.hidden=[8]", "runner.num_envs=1", "runner.fragment_length=16", "algorithm.batch_size=16"]
    train(*small, "compile=auto", f"threads={threads}", "stop.updates=25")
    assert all(loaded) and len(loaded) >= compiled and bool(prepared) == bool(compiled)
