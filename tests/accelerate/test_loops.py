"""`scan` under a record, against the plain loop."""

import pytest
import torch

from rltrain import Accelerator, scan
from rltrain.accelerate.recording import record

OUTSIDE = torch.full((3,), 0.5)
STEPS = {
    "pure": lambda x, a, b, w: ((x + a @ w).tanh() * b.sigmoid(), b + a),
    "unused": lambda x, a, b, w: (a.sin(), b.detach()),
    "closure": lambda x, a, b, w: ((x + a @ w) * OUTSIDE, b + a),
    "random": lambda x, a, b, w: (torch.dropout(x + a @ w, 0.5, True), b + a),
}


def gradients(step, order=1):
    def function(*tensors):
        x, a, b, w = tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        first, second = scan(step, x, [a, b], [w])
        total = first.square().sum() + second[:, 1].sum()
        for _ in range(order):
            found = torch.autograd.grad(total, tensors, create_graph=order > 1, materialize_grads=True)
            total = found[0].square().sum()
        return tuple(tensor.detach() for tensor in (first, second, *found))

    return function


def inputs(length):
    return tuple(torch.randn(shape) / 2 for shape in ((2, length, 3), (2, 3), (2, 3), (3, 3)))


@pytest.mark.parametrize(("name", "order"), [*((name, 1) for name in STEPS), ("pure", 2)])
def test_values_and_gradients_are_those_of_the_plain_loop(name, order):
    function, accelerator = gradients(STEPS[name], order), Accelerator(strict=True)
    accelerator.interpret = True
    recorded = accelerator(function)
    for seed in range(2):
        given, results = inputs(6), []
        for call in (function, recorded):
            torch.manual_seed(seed)
            results.append(call(*given))
        torch.testing.assert_close(*results)


def test_a_longer_sequence_makes_no_longer_a_program():
    short, long = (record(gradients(STEPS["pure"]), inputs(length)) for length in (4, 100))
    assert short.source.count("\n") == long.source.count("\n")


def test_compiled_loops_match_too_where_one_step_runs_over_two_lengths(warnings):
    def function(x, *rest):
        with torch.no_grad():
            longer = scan(STEPS["pure"], x, rest[:2], rest[2:])
        return *longer, *gradients(STEPS["pure"])(x[:, :4], *rest)

    compiled = Accelerator(strict=True)(function)
    for given in (inputs(6), inputs(6)):
        torch.testing.assert_close(compiled(*given), function(*given), rtol=1e-4, atol=1e-5)
    assert warnings == []
