"""Training sees what acting saw, and nothing of the padding."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from built_ins.models.memory_cases import FROZEN, MODELS, names_of, outcome, record
from rltrain import masked_mean
from rltrain.accelerate import programs
from rltrain.accelerate import recording as tracing
from rltrain.trees import leaves
from rltrain_plugins.algorithms.ppo import standardized

EXTRAS = "model.burn_in_len=3 model.prev_action=true model.prev_reward=true"


@pytest.fixture(scope="module", params=[(model, algorithm) for model in MODELS for algorithm in FROZEN], ids="-".join)
def recording(request, tmp_path_factory):
    return record(tmp_path_factory.mktemp("run"), *request.param, EXTRAS)


def assert_training_repeats_acting(recording):
    for raw in recording.batches:
        batch = recording.module.batches.prepare(raw)
        real = batch["mask"].nonzero().flatten().tolist()
        for encoder in recording.module.setup.encoders:
            acted = recording.acted[encoder.name]
            for key in {"obs", "next_obs"} & set(batch):
                names, outputs = names_of(batch[key]), encoder(batch[key])
                rows = [row for row in real if key == "obs" or names[row] in acted]  # nobody acts on a final one
                assert rows
                assert_close(outputs[rows], torch.stack([acted[names[row]] for row in rows]), atol=1e-5, rtol=0)


@pytest.mark.one_in(9)
def test_training_repeats_acting_with_burn_in_and_previous_actions(recording):
    assert_training_repeats_acting(recording)


@pytest.mark.one_in(5)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", "runner.horizon=5 runner.soft_horizon=true"),
        ("ppo", "model.max_seq_len=1 algorithm.share_encoder=true"),
        ("dqn", "buffer=prioritized buffer.capacity=30 runner.fragment_length=1 runner.horizon=6"),
    ],
)
def test_training_repeats_acting_from_stored_states(tmp_path, model, algorithm, overrides):
    assert_training_repeats_acting(record(tmp_path, model, algorithm, overrides))


def test_every_batch_has_one_shape(recording):
    shapes = [{name: value.shape for name, value in batch.items()} for batch in recording.batches]
    assert all(shape == shapes[0] for shape in shapes)
    assert shapes[0]["mask"] == (8, 4)


@pytest.mark.one_in(2)
def test_a_step_recorded_on_one_batch_is_right_for_another(recording):
    """Which is what compiling needs: no branch or shape depends on the data."""
    first, last = recording.batches[0], recording.batches[-1]
    program = tracing.record(lambda raw: outcome(recording.module, raw), (first,))
    with torch.no_grad():
        results = leaves(program.result)
        programs.load(program.source, len(results))(*leaves(last), *program.captured, *results)
    assert_close(results, leaves(outcome(recording.module, last)))


def padding_of(raw):
    """By entry of a batch, where it holds no step and nothing that a step reads."""
    padded, started = raw["mask"] == 0, raw["started"]
    last = raw["next_position"].mul(~padded).amax(1) if "next_position" in raw else 3 + raw["seq_lens"] - 1
    unread = ~started | (torch.arange(started.shape[1]) > last[:, None]) | padded[:, :1]
    by_shape = {padded.shape: padded, unread.shape: unread}
    places = {name: by_shape.get(value.shape[:2]) for name, value in raw.items() if name not in ("mask", "started")}
    return places | {name: padded[:, 0] for name in raw if name == "weights" or name.startswith("state.")}


def test_values_in_the_padding_change_nothing(recording):
    raw = min(recording.batches, key=lambda batch: batch["mask"].sum())
    spoiled = {name: value.clone() for name, value in raw.items()}
    for name, places in padding_of(raw).items():
        if places is not None:
            spoiled[name][places] = torch.nan if raw[name].is_floating_point() else 99
    assert spoiled["obs"].isnan().any() and spoiled["rewards"].isnan().any()
    assert_close(outcome(recording.module, spoiled), outcome(recording.module, raw), atol=0, rtol=0)


def lengthened(values):
    return torch.cat([values, torch.zeros_like(values[:, :2])], dim=1)


def test_more_padding_changes_nothing(recording):
    raw = recording.batches[-1]
    longer = {
        name: value if value.ndim == 1 or name.startswith("state.") else lengthened(value)
        for name, value in raw.items()
    }
    longer["started"] = torch.cat([raw["started"], raw["started"][:, -2:]], dim=1)
    assert_close(outcome(recording.module, longer), outcome(recording.module, raw), atol=1e-5, rtol=1e-4)


def test_burn_in_shapes_the_outputs_but_takes_no_gradient(recording):
    raw = recording.batches[-1]
    obs, encoder = raw["obs"].clone().requires_grad_(), recording.module.setup.encoders[0]
    outputs = encoder(recording.module.batches.prepare(raw | {"obs": obs})["obs"])
    (gradient,) = torch.autograd.grad(outputs.sum(), obs)
    assert gradient[:, 3:].any() and not gradient[:, :3].any()
    moved = torch.cat([obs[:, :3] + 1, obs[:, 3:]], dim=1)
    assert not torch.allclose(encoder(recording.module.batches.prepare(raw | {"obs": moved})["obs"]), outputs)


def test_means_and_priorities_leave_out_the_padding(recording):
    values, mask = torch.tensor([1.0, 2, 3, 4, 50, 50]), torch.tensor([1.0, 1, 1, 1, 0, 0])
    assert masked_mean(values, mask) == 2.5
    assert_close(standardized(values, mask)[:4], (values[:4] - 2.5) / 1.25**0.5)
    priority = recording.module.batches.priority(values, {"mask": mask.view(2, 3)})
    assert_close(priority, torch.tensor([0.9 * 3 + 0.1 * 2, 4.0]))


class Script(gym.Env):
    """Plays its episodes in turn. Each is its observations, the final one included."""

    observation_space, action_space = gym.spaces.Box(0, 100, (1,)), gym.spaces.Discrete(2)

    def __init__(self, *episodes):
        self.episodes, self.played = episodes, 0

    def reset(self, *, seed=None, options=None):
        self.left = [np.array([x], np.float32) for x in self.episodes[self.played % len(self.episodes)]]
        self.played += 1
        return self.left.pop(0), {}

    def step(self, action):
        return self.left.pop(0), 0.0, False, not self.left, {}


def toy_outputs(recording, key="obs"):
    """Each input, with the toy cell's outputs for it in the training passes."""
    seen = {}
    for batch in map(recording.module.batches.prepare, recording.batches):
        outputs = recording.module.setup.encoders[0](batch[key]).flatten().tolist()
        for (x,), output, real in zip(names_of(batch[key]), outputs, batch["mask"], strict=True):
            if real:
                seen.setdefault(x, set()).add(output)
    return seen


@pytest.mark.parametrize("burn_in", [0, 1, 5])
@pytest.mark.parametrize("fragment_length", [2, 4])
@pytest.mark.one_in(3)
def test_a_chunk_starts_from_the_state_before_it(tmp_path, burn_in, fragment_length):
    overrides = f"model.max_seq_len=2 model.burn_in_len={burn_in} runner.fragment_length={fragment_length}"
    recording = record(tmp_path, "toy", "ppo", overrides, "stop.env_steps=24", env=lambda: Script([1, 2, 3, 4, 9]))
    assert toy_outputs(recording) == {1: {2}, 2: {5}, 3: {9}, 4: {14}}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_an_end_clears_the_state_of_its_own_env_only(tmp_path, algorithm):
    # The first env made is only asked for its spaces.
    scripts = iter([[[0, 0]], [[1, 2, 3], [5, 6]], [[10, 20, 30, 40, 50]]])
    recording = record(tmp_path, "toy", algorithm, "runner.num_envs=2", env=lambda: Script(*next(scripts)))
    assert toy_outputs(recording) == {1: {2}, 2: {5}, 5: {6}, 10: {11}, 20: {32}, 30: {63}, 40: {104}}
    if algorithm == "dqn":  # two steps on, or fewer at the final or the newest observation
        assert toy_outputs(recording, "next_obs") == {3: {9}, 6: {13}, 20: {32}, 30: {63}, 40: {104}, 50: {155}}


@pytest.mark.parametrize("memory_len", [3, 30])
@pytest.mark.one_in(2)
def test_replay_stores_one_step_of_attention_memory_in_a_row(tmp_path, memory_len):
    recording = record(tmp_path, "gtrxl", "dqn", f"model.memory_len={memory_len}")
    assert recording.batches[0]["state.q"].shape == (8, memory_len, 2 * 8 + 1)
    observation, action, reward, state = 3 * 4, 8, 4, (2 * 8 + 1) * 4
    assert recording.buffer_state["width"] == observation + action + reward + state
