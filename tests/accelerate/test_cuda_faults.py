"""What goes wrong only on a GPU, and only in ways that the stand-in can be made to show."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from commands.support import command
from rltrain import Accelerator, UserError
from rltrain.accelerate import cuda_graph

SMALL = ["runner.num_envs=2", "runner.fragment_length=4", "algorithm.batch_size=8", "algorithm.epochs=1"]
SMALL += ["model.hidden=[4]", "eval.horizon=2"]


def test_the_stand_in_refuses_what_cuda_does(stand_in):
    ones = torch.ones(2, device="cuda")
    for mistake in (lambda: ones + torch.ones(2), lambda: ones + torch.ones(2, device="cuda:1"), ones.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    stream, graphs = torch.cuda.Stream(), [torch.cuda.CUDAGraph() for _ in range(3)]
    for mistake in (ones.sum().item, ones.cpu, lambda: torch.tensor([1], device="cuda")):
        with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(graphs[0], stream=stream):
            mistake()
    with torch.cuda.graph(graphs[1], stream=stream):
        ones += 1
    graphs[1].replay()
    assert ones.tolist() == [2, 2]
    del graphs[0]
    gc.collect()
    with pytest.raises(RuntimeError, match="illegal memory"):
        graphs[0].replay()


@pytest.mark.slow
def test_forty_evaluations_share_one_graph(stand_in, train, warnings):
    result = train(*SMALL, "device=cuda", "compile=auto", "eval.episodes=1", "eval.every_steps=8", "stop.env_steps=320")
    assert (result.env_steps, warnings) == (320, [])
    assert stand_in.captures == 4  # acting, values, the update, and greedy acting


def test_graphs_go_only_when_none_is_in_use(stand_in):
    def negation():
        function = Accelerator("cuda", compile=False)(torch.neg)
        assert function(torch.ones(1)).item() == -1
        return function

    kept = negation()
    for _ in range(40):
        negation()
    assert kept(torch.full((1,), 2.0)).item() == -2
    del kept
    gc.collect()
    negation()
    assert len(cuda_graph._graphs) == 1


def test_a_capture_that_fails_is_named_and_all_goes_on_eagerly(stand_in, train, warnings):
    parts = [f"plugins=[{Path(__file__).with_name('parts.py')}]", "model=dropout", "eval.episodes=1", "stop.updates=3"]
    eager = train(*SMALL, *parts, "device=cuda", "compile=false")
    assert stand_in.captures == 0
    stand_in.uncapturable.add(torch.ops.aten.addmm.default)
    fallen = train(*SMALL, *parts, "device=cuda", "compile=auto")
    assert fallen.metrics["total_loss"] == eager.metrics["total_loss"]
    assert {warning.partition(": ")[0] for warning in warnings} == {
        "Running eagerly, which is slower, because a plain CUDA graph failed"
    }
    policies = [rltrain.load_policy(fallen.run_dir, device="cuda", compile=compile) for compile in (False, True)]
    assert len({policy.act(np.zeros(4, np.float32)) for policy in policies}) == 1


def test_a_scalar_on_the_host_is_not_frozen_into_a_graph(stand_in, warnings):
    scale = torch.tensor(2.0)
    scaled = Accelerator("cuda", compile=False)(lambda x: x * scale)
    assert scaled(torch.ones(1)).item() == 2
    scale.fill_(3)
    assert scaled(torch.ones(1)).item() == 3
    assert "is not on cuda" in warnings[0]


def test_the_second_gpu_is_used_alone(stand_in, train, warnings):
    train(*SMALL, "device=cuda:1", "compile=auto", "eval.episodes=1", "stop.updates=2")
    assert (stand_in.used, warnings) == ({1}, [])


@pytest.mark.slow
def test_a_sweep_s_jobs_take_the_gpus_in_turn(stand_in, scratch):
    command("-m", "seed=0,1,2", *SMALL, "device=cuda", "stop.updates=1", "eval.episodes=1", "hydra.sweep.dir=sweep")
    configs = [path.read_text() for path in sorted(Path("sweep").glob("*/config.yaml"))]
    assert ["device: cuda:1" in config for config in configs] == [False, True, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_policy_cannot_be_loaded_onto_a_missing_gpu(train):
    with pytest.raises(UserError, match="device=cuda is not available"):
        rltrain.load_policy(train(*SMALL, "stop.updates=1").run_dir, device="cuda")
