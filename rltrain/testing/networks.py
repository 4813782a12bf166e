"""The conformance checks for connectors and models: both must compute the same when acting and when learning."""

import contextlib
import copy
from collections.abc import Sequence

import numpy as np
import torch

from rltrain.accelerate import Accelerator
from rltrain.episodes.columnar import Episodes
from rltrain.persistence.saved_run import SavedRun
from rltrain.policy.module import PolicyModule
from rltrain.policy.networks import Memory
from rltrain.sampling.sampler import Sampler
from rltrain.sampling.settings import SamplerSettings
from rltrain.spaces import zeros
from rltrain.testing.trial import configured, expect, same, small, trial
from rltrain.trees import blank_rows, tree_map


def check_connector(name: str, overrides: Sequence[str] = ()) -> None:
    """It gives what it declares, leaves the env's data alone, acts as it learns, and resumes exactly.

    For a connector that needs other spaces or infos, pass an `env.id` that has them.
    """
    overrides = [f"connector=[{name}]", *overrides]
    module = _fresh_module([*overrides, "normalize=false"])  # its output is then the connector's own
    blank = {
        key: blank_rows(module.columns.get(view.column, np.zeros(0, bool)), 3, *[len(view.shifts)] * view.stacked)
        for key, view in module.pipeline.views.items()
    }
    given = tree_map(lambda leaf: list(leaf.shape), module.pipeline.forward(module.accelerator.tensors(blank))[0])
    declared = tree_map(lambda leaf: list(leaf.shape), zeros(module.pipeline.observation_space, 3))
    expect(given == declared, f"For 3 rows, forward gives shapes {given}, but observation_space says {declared}.")
    with trial(overrides) as run:
        episodes = check_acting(run)
        (module,) = run.modules.values()
        before = copy.deepcopy({key: episodes.columns[key] for key in ("obs", "actions", "rewards")})
        module.pipeline.process(episodes)
        expect(same(before, episodes.columns), "process changed the env's own columns. Add new ones instead.")


def check_model(name: str, overrides: Sequence[str] = ()) -> None:
    """Its widths are as declared, its memory keeps the contract, it acts as it learns, and it resumes exactly.

    For a model that needs other spaces, such as images, pass an `env.id` that has them.
    """
    overrides = [f"model={name}", *overrides]
    model = (module := _fresh_module(overrides)).model
    space = module.pipeline.observation_space
    for method, layer, inputs in (
        ("features", model.features(space), tree_map(torch.from_numpy, zeros(space, 3))),
        ("hidden", model.hidden(5), torch.zeros(3, 5)),
    ):
        shape = list(layer.eval()(inputs).shape)
        expect(shape == [3, layer.width], f"For 3 rows, {method} gives shape {shape}, but its width is {layer.width}.")
    if (memory := model.memory(5)) is not None:
        with torch.no_grad():
            _check_memory(memory.eval(), inputs=5)
    with trial(overrides) as run:
        check_acting(run)


def check_acting(run: SavedRun) -> Episodes:
    """Greedy actions, taken step by step, must come out again from one batch of the stored steps, which it returns."""
    (module,) = run.modules.values()
    settings = SamplerSettings(num_envs=3, explore=False)
    sampler = Sampler(run.env_source(), run.modules, run.lineup, settings, module.accelerator)
    with contextlib.closing(sampler.envs):
        sampler.reset(0)
        sampler.sample(5)  # so that the next chunks begin in mid-episode
        (episodes,) = sampler.sample(20).episodes.values()
    views = module.pipeline.views | module.state_views
    stored = {name: episodes.view(view) for name, view in views.items()}
    raw = tree_map(torch.tensor, stored)
    with torch.no_grad():
        actions = module.act(module.batches.observations(raw), None)["actions"]
    expect(same(stored, raw), "An input was changed in place. Return new tensors.")
    expect(
        same(tree_map(lambda leaf: leaf[episodes.step_rows], episodes.columns["actions"]), actions, tolerance=1e-5),
        "The stored steps give other greedy actions in one batch than they did one by one. A row's result must depend "
        "on that row alone: not on other rows, on earlier calls, or on random numbers.",
    )
    return episodes


def _fresh_module(overrides: Sequence[str]) -> PolicyModule:
    config = configured(small(overrides))
    (spaces,) = config.env.build(None).agents().values()
    return PolicyModule("checked", config, spaces, Accelerator(compile=False))


def _check_memory(memory: Memory, *, inputs: int) -> None:
    x = torch.randn(2, 6, inputs, generator=torch.Generator().manual_seed(0))
    past = blank = torch.zeros(2, memory.depth, memory.state_width)
    outputs, states = memory(x, blank, None)
    shapes, declared = [list(outputs.shape), list(states.shape)], [[2, 6, memory.width], [2, 6, memory.state_width]]
    expect(shapes == declared, f"The memory gives shapes {shapes}, but width and state_width say {declared}.")
    for t in range(6):
        output, state = memory(x[:, t : t + 1], past, None)
        past = torch.cat([past[:, 1:], state], dim=1)
        expect(
            same((output[:, 0], state[:, 0]), (outputs[:, t], states[:, t]), tolerance=1e-4),
            f"At step {t}, the memory gives one result step by step and another on the whole sequence.",
        )
    started = (torch.arange(8) >= 2).expand(2, 8)
    _, late = memory(torch.cat([x[:, -2:], x], dim=1), blank, started)
    expect(
        not late[:, :2].any() and same(late[:, 2:], states, tolerance=1e-4),
        "Where `started` is false, the memory must leave a zero state, and later steps must not see those inputs.",
    )
