"""Each layer against an independent, slow version of itself."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rltrain_plugins.models.gtrxl import Gate, GTrXLConfig, GTrXLLayer, RelativeAttention
from rltrain_plugins.models.recurrent import GRULayer, LSTMLayer

CONFIG = GTrXLConfig(width=6, units=2, heads=2, head_size=4, mlp_width=5, memory_len=3)
LAYERS = {"lstm": lambda: LSTMLayer(2, 6), "gru": lambda: GRULayer(2, 6), "gtrxl": lambda: GTrXLLayer(2, CONFIG)}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        yield


def shaken(module):
    """Biases that start at zero would hide a mistake."""
    for weight in module.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    return module


def blank(layer, rows):
    return torch.zeros(rows, layer.depth, layer.state_width)


def in_chunks(layer, x, sizes):
    past, outputs = blank(layer, len(x)), []
    for chunk in x.split(sizes, dim=1):
        output, states = layer(chunk, past, None)
        past = torch.cat([past, states], dim=1)[:, -layer.depth :]
        outputs.append(output)
    return torch.cat(outputs, dim=1)


@pytest.mark.parametrize(("name", "reference"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_cells_match_torch(name, reference):
    layer, reference = shaken(LAYERS[name]()), reference(2, 6, batch_first=True)
    reference.weight_ih_l0.copy_(layer.from_input.weight)
    reference.bias_ih_l0.copy_(layer.from_input.bias)
    reference.weight_hh_l0.copy_(layer.from_output.T)
    reference.bias_hh_l0.zero_()
    x = torch.randn(3, 7, 2)
    assert_close(in_chunks(layer, x, 7), reference(x)[0])


def test_attention_matches_the_formula_pair_by_pair():
    attention, window = shaken(RelativeAttention(CONFIG)), torch.randn(8, 6)
    present = torch.arange(8) >= 2

    def position(distance):
        angles = [distance / 10_000 ** (2 * i / 6) for i in range(3)]
        return attention.position(torch.tensor([*map(math.sin, angles), *map(math.cos, angles)]))

    def head(t, h):
        part, seen = slice(4 * h, 4 * h + 4), range(max(2, t - 3), t + 1)
        query = attention.query(window[t])[part]
        by_content = [(query + attention.content_bias[h]) @ attention.key(window[s])[part] for s in seen]
        by_position = [(query + attention.position_bias[h]) @ position(t - s)[part] for s in seen]
        weights = ((torch.stack(by_content) + torch.stack(by_position)) / math.sqrt(4)).softmax(0)
        return sum(weight * attention.value(window[s])[part] for weight, s in zip(weights, seen, strict=True))

    expected = torch.stack([attention.output(torch.cat([head(t, 0), head(t, 1)])) for t in range(3, 8)])
    assert_close(attention(window[None], present[None])[0], expected)


def test_a_gate_without_weights_keeps_sigmoid_of_its_bias_of_the_skip_path():
    gate, skip = Gate(3, bias=2.0), torch.randn(4, 3)
    for layer in gate.children():
        layer.weight.zero_()
    assert_close(gate(skip, torch.randn(4, 3)), skip / (1 + math.exp(-2)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("sizes", [[7], [4, 3], [2, 1, 4]])
def test_chunks_give_what_single_steps_do(name, sizes):
    layer, x = shaken(LAYERS[name]()), torch.randn(3, 7, 2)
    assert_close(in_chunks(layer, x, sizes), in_chunks(layer, x, 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_positions_before_the_episode_leave_no_trace(name):
    layer, x = shaken(LAYERS[name]()), torch.randn(1, 7, 2)
    outputs, states = layer(x, blank(layer, 1), torch.arange(7)[None] >= 2)
    assert not states[:, :2].any()
    assert_close(outputs[:, 2:], in_chunks(layer, x[:, 2:], 1))


@pytest.mark.parametrize("units", [1, 2])
@pytest.mark.parametrize("step", [0, 6, 11])
def test_a_step_reaches_the_next_memory_len_steps_in_each_unit_and_no_others(units, step):
    layer, x = shaken(GTrXLLayer(2, GTrXLConfig(width=6, units=units, memory_len=3))), torch.randn(1, 12, 2)
    changed = x.clone()
    changed[0, step] += 1
    differs = (in_chunks(layer, changed, [8, 4]) != in_chunks(layer, x, [8, 4])).any(2)[0]
    assert differs.tolist() == [step <= t <= step + 3 * units for t in range(12)]
