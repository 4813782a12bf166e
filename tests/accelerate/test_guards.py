"""Whatever Python state a loss reads or changes, and whenever that happens, a compiled step does as the eager one."""

import collections
import dataclasses
import enum
import functools
import gc
import itertools
import math
import os
import random
import signal
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rltrain import Accelerator, Adam, Loss, Phase, UserError
from rltrain.accelerate import FusedStep, purity


class Level(enum.Enum):
    ONE, TWO, THREE = 1.0, 2.0, 3.0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: float = 1.0


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Base(nn.Module):
    inherited = 1.0


SETUP = """
GLOBAL = 1.0
REGISTRY = {"env": types.SimpleNamespace(level=1.0)}
settings = types.ModuleType("settings")
settings.weight = 1.0

@functools.cache
def singleton():
    return types.SimpleNamespace(value=1.0)

@functools.lru_cache(maxsize=2)
def bounded_singleton():
    return [1.0]

def helper(scale=1.0):
    return scale

def cell():
    value = 1.0
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return get, put

class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        return gradient * REGISTRY.get("slope", 1.0)

class Temporary:
    value = 1.0
    def __rmul__(self, other):
        return other * self.value

class Parent(Base):
    inherited = 1.0

class Model(Parent):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 3), Scale(1.0), nn.Tanh(), nn.Dropout(0.0), nn.Linear(3, 1))
        self.number, self.flag, self.seen, self.cache, self.last, self.stage_1 = 1.0, False, 0, None, None, 1.0
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(value=1.0))
        self.items, self.table, self.names = [1.0, 1.0], {"a": 1.0, "b": [1.0]}, {"x"}
        self.long, self.queue = [1.0] * 40, collections.deque([1.0], maxlen=2)
        self.counts, self.ordered = collections.defaultdict(float), collections.OrderedDict(a=1.0, b=2.0)
        self.array, self.pair = np.ones(2, np.float32), (1.0, [1.0])
        self.objects = [types.SimpleNamespace(value=1.0) for _ in range(2)]
        self.slotted, self.frozen, self.level = Slotted(), Frozen(), Level.ONE
        self.get, self.put = cell()
        self.bound = functools.partial(max, 1.0)
        self.chain = collections.ChainMap({}, self.table)
        self.tensor, self.history = torch.tensor(1.0), []
        self.register_buffer("buffer", torch.tensor(1.0))
        self.iterator, self.generator = itertools.count(1), (1 / i for i in itertools.count(1))
        self.rng, self.python_rng = np.random.default_rng(0), random.Random(0)
        self.adam = Adam(self.layers.parameters(), lr=0.1)

    @property
    def derived(self):
        return 2 * self.number

    @functools.cached_property
    def once(self):
        return self.number

    def method(self):
        return 1.0

    def pick(self):
        return self.objects[1]
"""
# How the loss gets a number, and how code outside it changes that number to `v`.
STEADY = {
    "attribute": ("self.number", "self.number = v"),
    "flag": ("2 if self.flag else 1", "self.flag = v > 1"),
    "threshold": ("2 if self.seen > 2 else 1", "self.seen = v"),
    "type": ("torch.tensor(2**24 + 1).mul(self.number).remainder(2) + 1", "self.number = 1 if v > 1 else 1.0"),
    "nested": ("self.config.inner.value", "self.config.inner.value = v"),
    "replaced holder": ("self.config.inner.value", "self.config.inner = types.SimpleNamespace(value=v)"),
    "global": ("GLOBAL", "globals()['GLOBAL'] = v"),
    "registry": ("REGISTRY['env'].level", "REGISTRY['env'].level = v"),
    "module": ("settings.weight", "settings.weight = v"),
    "environment": ("float(os.environ.get('GUARD_TEST', 1))", "os.environ['GUARD_TEST'] = str(v)"),
    "class": ("self.shared", "Model.shared = v"),
    "shadowed class": ("self.shared", "self.shared = v"),
    "parent class": ("super().inherited", "Parent.inherited = v"),
    "class of a temporary": ("1 * Temporary()", "Temporary.value = v"),
    "closure": ("self.get()", "self.put(v)"),
    "default": ("helper()", "helper.__defaults__ = (v,)"),
    "partial": ("self.bound(0)", "self.bound = functools.partial(max, v)"),
    "list": ("self.items[1]", "self.items[1] = v"),
    "grown list": ("sum(self.items)", "self.items.append(v)"),
    "long list": ("max(self.long)", "self.long[33] = v"),
    "dict": ("self.table['a']", "self.table['a'] = v"),
    "new key": ("self.table.get('c', 1)", "self.table['c'] = v"),
    "list in dict": ("self.table['b'][0]", "self.table['b'][0] = v"),
    "defaultdict": ("self.counts['n'] + 1", "self.counts['n'] = v"),
    "order": ("next(iter(self.ordered.values()))", "self.ordered.move_to_end('a' if v > 1 else 'b')"),
    "chained dicts": ("self.chain['a']", "self.table['a'] = v"),
    "set": ("len(self.names)", "self.names.add(v)"),
    "deque": ("self.queue[-1]", "self.queue.append(v)"),
    "list in tuple": ("self.pair[1][0]", "self.pair[1][0] = v"),
    "array": ("float(self.array[1])", "self.array[1] = v"),
    "array as tensor": ("torch.from_numpy(self.array).sum()", "self.array *= v"),
    "array function": ("float(np.mean(self.array))", "self.array[0] = v"),
    "comprehension": ("sum([item.value for item in self.objects])", "self.objects[0].value = v"),
    "result of a call": ("self.pick().value", "self.objects[1].value = v"),
    "either": ("(self.frozen if self.flag else self.slotted).value", "self.slotted.value = v"),
    "slots": ("self.slotted.value", "self.slotted.value = v"),
    "dataclass": ("dataclasses.replace(self.frozen).value", "self.frozen = Frozen(v)"),
    "enum": ("self.level.value", "self.level = Level(v)"),
    "property": ("self.derived", "self.number = v"),
    "cached property": ("self.once", "self.number = v; vars(self).pop('once', None)"),
    "method": ("self.method()", "self.method = lambda: v"),
    "patched class": ("self.method()", "Model.method = lambda self: v"),
    "computed name": ("getattr(self, f'stage_{1}')", "self.stage_1 = v"),
    "missing name": ("getattr(self, 'later', 1)", "self.later = v"),
    "hasattr": ("1 + hasattr(self.config, 'later')", "self.config.later = v"),
    "vars": ("vars(self.config.inner)['value']", "self.config.inner.value = v"),
    "singleton": ("singleton().value", "singleton().value = v"),
    "bounded singleton": ("bounded_singleton()[0]", "bounded_singleton()[0] = v"),
    "tensor": ("self.tensor", "self.tensor = torch.tensor(v)"),
    "tensor's memory": ("self.tensor", "self.tensor.data = torch.tensor(v)"),
    "buffer": ("self.buffer", "self.buffer = torch.tensor(v)"),
    "in place": ("self.buffer", "self.buffer.fill_(v)"),
    "backward": ("Triple.apply(self.layers[0].bias).sum()", "REGISTRY['slope'] = v"),
    "layer": ("1", "self.layers[1].factor = v"),
    "swapped layer": ("1", "self.layers[2] = nn.ReLU() if v > 1 else nn.Tanh()"),
    "added layer": ("1", "self.layers.append(Scale(v))"),
    "forward": ("1", "self.layers[2].forward = lambda x: x * v"),
    "hook": ("1", "self.layers[0].register_forward_hook(lambda layer, x, y: y * v)"),
    "gradient hook": ("1", "self.layers[4].weight.register_hook(lambda gradient: gradient - v)"),
    "dropout": ("1", "self.layers[3].p = v / 10"),
    "mode": ("1", "self.layers[3].p = 0.5; self.layers[3].train(v < 3)"),
    "frozen": ("1", "self.layers[0].requires_grad_(v != 2)"),
    "learning rate": ("1", "self.adam.lr = (v - 1) / 20"),
    "lazy": ("self.lazily()", "self.cache = None; self.number = v"),
}
RESTLESS = {
    "counter": ("self.count()", "pass"),
    "global counter": ("count()", "pass"),
    "closure counter": ("self.put(self.get() + 1) or self.get()", "pass"),
    "log": ("self.history.append(1) or len(self.history)", "pass"),
    "mailbox": ("self.post()", "self.history.append(self.last); self.last = None"),
    "new attribute": ("self.sign()", "self.history.append(vars(self.objects[1]).pop('signed', None))"),
    "class attribute": ("setattr(Model, 'signed', 1) or 1", "self.history.append(Model.signed); del Model.signed"),
    "setattr": ("setattr(self, 'seen', self.seen + 1) or self.seen", "pass"),
    "array write": ("float(np.add(self.array, 1, out=self.array)[0] > 3) + 1", "pass"),
    "iterator": ("next(self.iterator) // 4 + 1", "pass"),
    "generator": ("round(next(self.generator)) + 1", "pass"),
    "own generator": ("1 + (self.rng.random() > 0.7)", "pass"),
    "Python's generator": ("1 + (self.python_rng.random() > 0.7)", "pass"),
    "global generator": ("1 + (random.random() > 0.7) + (np.random.rand() > 0.7)", "pass"),
    "clock": ("1 + (time.time() < 0)", "pass"),
    "file": ("len(open(PATH).read())", "Path(PATH).write_text('x' * int(v))"),
    "value": ("self.count() + x.sum().item()", "pass"),
}
METHODS = """
    def count(self):
        self.seen += 1
        return 2 if self.seen > 4 else 1

    def lazily(self):
        if self.cache is None:
            self.cache = torch.ones(()) * self.number
        return self.cache

    def sign(self):
        self.pick().signed = True
        return 1

    def post(self):
        self.last = "sent"
        return 1

    def loss(self, batch):
        x = batch["x"]
        return Loss((self.layers(x) * {factors}).square().mean())

    def change(self, which, v):
        {changes}

def count():
    global GLOBAL
    GLOBAL += 1
    return 1 + (GLOBAL > 4)
"""
CASES = STEADY | RESTLESS


def history(folder, names, changes, *, compile, steps=7):
    """Weights and Python state after each step. `changes` has pairs of a case's number and a value, by step."""
    factors = " * ".join(f"({CASES[name][0]})" for name in names)
    branches = "\n        ".join(f"if which == {i}: {CASES[name][1]}" for i, name in enumerate(names))
    path, text = folder / "plugin.py", folder / "text"
    path.write_text(SETUP + METHODS.format(factors=factors, changes=branches))
    text.write_text("x")
    imported = (collections, dataclasses, functools, itertools, math, os, random, time, types, torch, Path)
    scope = {item.__name__: item for item in (*imported, Adam, Base, Frozen, Level, Loss, Scale, Slotted)}
    scope |= {"__name__": "plugin", "np": np, "nn": nn, "PATH": str(text)}
    exec(compile_source(path), scope)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model, accelerator, seen = scope["Model"](), Accelerator(compile=compile), []
    accelerator.interpret = True
    step = FusedStep([Phase("fit", model.loss, [model.adam])], accelerator)
    try:
        for i, x in enumerate(torch.randn(steps, 4, 2)):
            for which, value in changes.get(i, ()):
                model.change(which % len(names), value)
            step({"x": x})
            state = (model.seen, scope["GLOBAL"], model.get(), list(model.history), model.last, model.array.tolist())
            seen.append((model.adam.flat.tolist(), step.latest("fit_loss"), state, torch.rand(1).item()))
    finally:
        os.environ.pop("GUARD_TEST", None)
    return seen, accelerator.fallbacks


def compile_source(path):
    return compile(path.read_text(), str(path), "exec")


@pytest.mark.parametrize("name", STEADY)
@pytest.mark.one_in(2)
def test_a_change_counts_from_the_very_step_and_the_loss_stays_compiled(tmp_path, name):
    changes = {3: [(0, 3.0 if name in ("threshold", "mode") else 2.0)]}
    changes |= {0: [(0, 1.0)]} if name == "mode" else {}
    eager, _ = history(tmp_path, [name], changes, compile=False)
    unchanged, _ = history(tmp_path, [name], {step: changes[step] for step in changes if step < 3}, compile=False)
    assert eager[:3] == unchanged[:3] and eager[3] != unchanged[3]
    assert history(tmp_path, [name], changes, compile=True) == (eager, set())


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", RESTLESS)
def test_what_cannot_be_followed_runs_eagerly_and_its_line_is_named(tmp_path, name):
    changes = {step: [(0, step)] for step in range(1, 7)}
    compiled, (message,) = history(tmp_path, [name], changes, compile=True)
    assert compiled == history(tmp_path, [name], changes, compile=False)[0]
    assert f"{tmp_path / 'plugin.py'}:" in message


CHANGES = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([1.0, 2.0, 3.0])), min_size=1, max_size=2)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    steady=st.lists(st.sampled_from(sorted(STEADY)), min_size=1, max_size=4, unique=True),
    restless=st.sampled_from([None] * 45 + sorted(RESTLESS)),
    changes=st.dictionaries(st.integers(0, 8), CHANGES, max_size=6),
)
def test_no_mix_of_reads_and_changes_differs_from_eager(tmp_path_factory, steady, restless, changes):
    folder, names = tmp_path_factory.mktemp("mix"), [*steady, *filter(None, [restless])]
    eager, compiled = (history(folder, names, changes, compile=compile, steps=9)[0] for compile in (False, True))
    assert repr(compiled) == repr(eager)


def test_a_value_that_keeps_changing_is_named_and_then_costs_no_more_records(tmp_path):
    changes = {step: [(0, float(step))] for step in range(2, 9)}
    _, (message,) = history(tmp_path, ["attribute"], changes, compile=True, steps=9)
    assert "`self.number`, which keeps changing: `return Loss(" in message


def test_an_equal_value_is_no_change(tmp_path):
    changes = {step: [(0, float("1"))] for step in range(9)}
    assert not history(tmp_path, ["attribute"], changes, compile=True, steps=9)[1]


def test_a_bound_call_sees_a_plugin_s_value_at_once_and_its_layers_in_the_next_epoch():
    layer, state, accelerator = nn.LeakyReLU(1.0), types.SimpleNamespace(scale=1.0), Accelerator()
    accelerator.interpret = True
    call = accelerator(lambda x: layer(x) * state.scale).bind(torch.tensor(-1.0))
    assert [call().item(), call().item()] == [-1, -1]
    state.scale = 2.0
    assert [call().item(), call().item()] == [-2, -2]
    layer.negative_slope, accelerator.epoch = 3.0, 1
    assert call().item() == -6


def test_compile_true_stops_at_what_it_cannot_compile():
    numbers = itertools.count()
    with pytest.raises(UserError, match=r"compile=true, but .*test_guards.py:\d+ uses `numbers`, a count"):
        Accelerator(strict=True)(lambda x: x + next(numbers))(torch.ones(1))


def test_a_debugger_gets_its_hook_back_and_an_error_passes_through():
    def hook(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        with pytest.raises(AttributeError, match="nothing"):
            Accelerator()(lambda x: getattr(math, "no" + "thing"))(torch.ones(1))
        assert (sys.gettrace(), "getattr" in globals()) == (hook, False)
    finally:
        sys.settrace(before)


def test_a_signal_or_a_finalizer_in_mid_call_is_no_part_of_it(monkeypatch):
    seen = []

    class Garbage:
        def __del__(self):
            seen.append("finalized")

    def function(x):
        signal.raise_signal(signal.SIGTERM)
        return x + len([[] for _ in range(3000)])

    monkeypatch.setattr(purity, "is_pure", lambda _: True)
    accelerator = Accelerator(strict=True)
    accelerator.interpret = True
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append("signalled"))
    try:
        gc.collect()
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        assert accelerator(function)(torch.zeros(1)).item() == 3000
    finally:
        signal.signal(signal.SIGTERM, before)
    assert "signalled" in seen
