"""The fused step against the eager one and against torch's own optimiser, on every device at hand."""

import copy

import pytest
import torch
from torch import nn

from rltrain import Adam, Loss, Phase, Target, UserError
from rltrain.accelerate import Accelerator, FusedStep, cpu_library
from rltrain.accelerate.programs import interpret, load
from rltrain.accelerate.recording import Untraceable, record

MODES = {"eager": ("cpu", False), "compiled": ("cpu", True), "graph": ("cuda", False), "compiled graph": ("cuda", True)}


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("device", "compile"), MODES.values(), ids=MODES)
def test_the_step_matches_torch_optim(request, warnings, device, compile):
    """The second phase reads what the first moved."""
    if device == "cuda":
        request.getfixturevalue("gpu")
    torch.manual_seed(0)
    hidden = [nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 24, bias=False)]
    network = nn.Sequential(*hidden, nn.BatchNorm1d(24), nn.Linear(24, 2)).to(device)
    offset = nn.Parameter(torch.zeros(2, device=device))
    plain, plain_offset, plain_target = map(copy.deepcopy, (network, offset, network))
    lr, target = torch.tensor(0.01, device=device), Target(network)

    def fit(network, batch):
        return (network(batch["x"]) - batch["y"]).square().mean(1)

    def follow(network, offset, batch):
        return (network(batch["x"]).detach() - offset).square().mean()

    phases = [
        Phase(
            "fit",
            lambda batch: Loss((errors := fit(network, batch)).mean(), {"worst": errors.max()}, errors),
            [Adam(network.parameters(), lr=lr, max_grad_norm=0.5, eps=1e-4)],
            then=lambda: target.update(0.25),
        ),
        Phase("follow", lambda batch: Loss(follow(network, offset, batch)), [Adam([offset], lr=lr, eps=1e-4)]),
    ]
    accelerator = Accelerator(device, compile=compile, strict=True)
    step, losses = FusedStep(phases, accelerator), []
    optimizers = [
        torch.optim.Adam(weights, eps=1e-4, foreach=False) for weights in (plain.parameters(), [plain_offset])
    ]
    for i in range(6):
        batch = {"x": torch.randn(300, 4), "y": torch.randn(300, 2) + 1}
        lr.fill_(0.01 / (i + 1))
        priorities = step(batch)

        batch = {name: values.to(device) for name, values in batch.items()}
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr.item()
            optimizer.zero_grad()
        errors = fit(plain, batch)
        errors.mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5, foreach=False)
        optimizers[0].step()
        for trailing, weight in zip(plain_target.parameters(), plain.parameters(), strict=True):
            trailing.data = 0.75 * trailing.data + 0.25 * weight.data
        follow(plain, plain_offset, batch).backward()
        optimizers[1].step()
        losses.append(errors.mean().item())
        torch.testing.assert_close(priorities, errors, rtol=1e-3, atol=1e-3)

    close = {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), **close)
    torch.testing.assert_close(list(target.parameters()), list(plain_target.parameters()), **close)
    torch.testing.assert_close(offset, plain_offset, **close)
    assert step.latest("worst") == pytest.approx(errors.max().item(), rel=1e-3)
    assert step.take_metrics()["fit_loss"] == pytest.approx(sum(losses) / 6, rel=1e-3)
    assert (step.take_metrics(), warnings) == ({}, [])


def operands(batch, rows, inner, columns, layouts, generator):
    """Whole numbers, whose products are exact in any order. They start inside their memory, as flat weights do."""

    def matrix(height, width, layout):
        strides = {
            "r": (height * width, width, 1),
            "c": (height * width, 1, height),
            "g": (height * (width + 3), width + 3, 1),  # gaps between the rows
            "s": (0, width, 1),  # one matrix for the whole batch
        }
        memory = torch.randint(-3, 4, (5 + max(batch, 1) * height * (width + 3),), generator=generator).float()
        values = memory.as_strided((max(batch, 1), height, width), strides[layout], 5)
        return values if batch else values[0]

    return matrix(rows, inner, layouts[0]), matrix(inner, columns, layouts[1]), matrix(1, columns, "r")


def check_products(cases, threads):
    generator = torch.Generator().manual_seed(0)
    sides = [operands(*case, generator) for case in cases]

    def products():
        return tuple(
            (left @ right if i % 2 else bias.baddbmm(left, right) if left.ndim == 3 else bias[0].addmm(left, right))
            .view(-1)
            .relu()
            + (right.sum(0, keepdim=True) ** 2).amax()
            for i, (left, right, bias) in enumerate(sides)
        )

    torch.set_num_threads(threads)
    try:
        accelerator = Accelerator(strict=True)
        compiled = accelerator(products)()
        assert not accelerator.fallbacks
    finally:
        torch.set_num_threads(1)
    assert [case for case, *pair in zip(cases, compiled, products(), strict=True) if not torch.equal(*pair)] == []


def test_each_way_of_multiplying_is_exact():
    loops = [(0, 9, 3, 20, "rc"), (2, 9, 20, 3, "sr"), (0, 1, 70, 33, "gc"), (2, 2, 37, 20, "cr")]
    generated = [(0, 37, 11, 50, "gc"), (2, 64, 64, 64, "sg"), (0, 16, 300, 256, "rc"), (3, 70, 37, 6, "cr")]
    in_blocks = [(0, 20, 1100, 33, "cr"), (2, 2, 1024, 40, "cs")]
    check_products([*loops, *generated, *in_blocks, (0, 410, 410, 410, "gc"), (0, 500, 400, 400, "cr")], threads=2)


def test_a_delayed_phase_runs_on_every_nth_step():
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    phases = [
        Phase(str(n), lambda _, w=w: Loss(-w), [Adam([w], lr=1)], every=n) for n, w in zip((1, 3), weights, strict=True)
    ]
    step = FusedStep(phases, Accelerator(compile=False))
    for _ in range(7):
        step({})
    assert [weight.item() for weight in weights] == pytest.approx([7, 2], abs=1e-3)


def test_recording_changes_nothing_and_the_program_repeats_the_call():
    memory = torch.arange(4.0)
    head, tail = memory[:2], memory[2:]

    def function(x):
        memory.add_(1)
        return {"sum": head * x + tail * torch.tensor([1.0, 2.0])}

    program = record(function, (torch.ones(2),))
    assert memory.tolist() == [0, 1, 2, 3]
    load(program.source, 1)(torch.full((2,), 10.0), *program.captured, program.result["sum"])
    assert program.result["sum"].tolist() == [13, 28]
    assert memory.tolist() == [1, 2, 3, 4]


def test_edited_code_is_another_program():
    sources = {record(lambda x, k=k: x * k, (torch.ones(2),)).source for k in (1, 2, 2)}
    assert len(sources) == 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, "reads a tensor's value"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "out of torch"),
        (lambda x: x * x.tolist()[0], "out of torch"),
        (lambda x: x[x > 0], "shape depends on the data"),
        (lambda x: x + torch.rand(2, generator=torch.Generator()), "generator"),
        (lambda x: setattr(x, "data", x * 2) or x, "replaces a tensor"),
    ],
)
def test_what_a_program_cannot_repeat_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        record(function, (torch.ones(2),))


def test_what_can_wait_is_eager_at_the_start_and_compiles_meanwhile(monkeypatch):
    events = []

    def replay(*arguments):
        events.append("loaded")
        return interpret(*arguments)

    monkeypatch.setattr(cpu_library, "prepare", lambda *_: events.append("prepared"))
    monkeypatch.setattr(cpu_library, "load", replay)
    accelerator = Accelerator()
    accelerator.starting = True
    patient, urgent = accelerator(torch.neg), accelerator(torch.exp, can_wait=False)
    assert ([patient(torch.tensor(x)).item() for x in (1, 2)], events) == ([-1, -2], ["prepared"])
    assert (urgent(torch.tensor(0.0)).item(), events) == (1, ["prepared", "loaded"])
    accelerator.starting = False
    results = [patient(torch.tensor(x)) for x in (3, 4)]  # the second call must not overwrite the first result
    assert (results, events) == ([-3, -4], ["prepared", "loaded", "loaded"])


def test_untraceable_code_runs_eagerly_and_its_line_is_named_once(notices):
    def branching(x):
        return x if x.sum() > 0 else -x

    compiled = Accelerator()(branching)
    assert [compiled(torch.full((n,), v))[0].item() for n, v in ((1, 2.0), (1, -3.0), (2, -4.0))] == [2, 3, 4]
    (notice,) = notices
    assert f"test_accelerate.py:{branching.__code__.co_firstlineno + 1}" in notice
    with pytest.raises(UserError, match="compile=true"):
        Accelerator(strict=True)(branching)(torch.ones(1))


def test_without_a_compiler_it_runs_eagerly_and_says_so_once(monkeypatch, tmp_path, notices):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("RLTRAIN_CACHE", str(tmp_path))
    accelerator = Accelerator()
    assert [accelerator(function)(torch.zeros(1)).item() for function in (torch.exp, torch.cos)] == [1, 1]
    (notice,) = notices
    assert "no C++ compiler" in notice


def test_a_weight_without_gradients_stays_put_and_its_moments_stay_normal():
    weight = nn.Parameter(torch.ones(1))
    adam = Adam([weight], lr=1e-3, betas=(0.7, 0.8))
    adam.step([torch.ones(1)])
    places = []
    for _ in range(600):
        adam.step([torch.zeros(1)])
        places.append(weight.item())
    assert places[200] == places[-1]
    assert min(adam.mean, adam.mean_square) > torch.finfo().tiny


def test_a_parameter_belongs_to_one_optimiser():
    layer = nn.Linear(2, 2)
    Adam(layer.parameters(), lr=1)
    with pytest.raises(ValueError, match="two optimisers"):
        Adam(layer.parameters(), lr=1)


def test_the_compiler_s_tanh_is_close_and_bounded():
    from rltrain.accelerate.cpu_elementwise import rational_tanh

    sizes = torch.cat([torch.linspace(1e-9, 12, 2_000_001), torch.tensor([1e-30, 1e30, torch.inf])])
    found = rational_tanh(values := torch.cat([sizes, -sizes]))
    assert (found / values.double().tanh() - 1).abs().max() < 1e-6
    assert found.abs().max() <= 1 and rational_tanh(torch.tensor(torch.nan)).isnan()
