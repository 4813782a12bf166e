"""Runs a tensor function compiled on CPU, as a CUDA graph on GPU, or eagerly where neither is possible."""

import collections
import functools
import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from rltrain.accelerate import cpu_library, cuda_graph, inductor, programs, replay
from rltrain.accelerate.checking import Check
from rltrain.accelerate.guards import Guard, Guards
from rltrain.accelerate.pooling import Exchange
from rltrain.accelerate.programs import Call, Program
from rltrain.accelerate.recording import Recording, observe
from rltrain.accelerate.watching import Watch
from rltrain.errors import UserError
from rltrain.support.threads import one_thread
from rltrain.trees import Tree, leaves, tree_map

log = logging.getLogger("rltrain")
Builder = Callable[[Program, list[Tensor]], Call]

_MOST_CHANGES = 3  # of one value, each of which may cost a compile
_KEEP_IN_A_TENSOR = "To compile it, keep that value in a buffer (register_buffer), and update it in place."


def check_device(requested: str) -> None:
    available = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count() if requested != "cpu" else 0))]
    if requested not in available and not (requested == "cuda" and len(available) > 1):
        raise UserError(f"device={requested} is not available here. Choices: {', '.join(available)}.")


class Accelerator:
    """The device and compile mode of a run.

    With `strict`, a function that cannot be compiled is an error. Otherwise it runs eagerly, and the cause is named
    once. CUDA graphs cost nothing to make, so `cuda_graphs` can be on while `compile` is off. On the CPU, a
    function that is not compiled is replayed from its record once it has had `replay_after` eager calls.
    """

    def __init__(
        self,
        device: str = "cpu",
        *,
        compile: bool = True,
        cuda_graphs: bool = True,
        strict: bool = False,
        replay_after: float = math.inf,
    ) -> None:
        check_device(str(device))
        self.device = torch.device(device)
        self.compile = compile
        self.cuda_graphs = cuda_graphs and self.device.type == "cuda"
        self.strict = strict
        self.replay_after = replay_after if self.device.type == "cpu" else math.inf
        self.interpret = False
        """Run each record operation by operation, in place of compiling it. It is for tests."""
        self.epoch = 0
        """Raise it after other code has run. A bound call then checks its layers too, and not only plugins' values."""
        self.starting = False
        """While this is set, functions that can wait run eagerly, and are compiled meanwhile."""
        self.changes: dict[str, int] = {}
        """How often each Python value has changed. A checkpoint has it, so that the same steps are eager after it."""
        self.fallbacks: set[str] = set()
        self.replayed: dict[int, tuple[Program, list[Tensor], int]] | None = None
        """Where it is a dict, replays leave their records there for `compile_ahead`, and keep to one thread."""
        self.eager_acting_seconds = 5e-5
        """About what compiling saves each time that the policy acts."""

    def __call__(self, function: Callable[..., Tree], *, can_wait: bool = True) -> Compiled:
        return Compiled(function, self, can_wait)

    def compile_ahead(self) -> None:
        """Have another process compile what has been replayed, so that it is ready when `compile` is set."""
        while self.replayed:
            cpu_library.prepare(*self.replayed.popitem()[1])

    def tensors(self, values: Tree) -> Tree:
        """Arrays or tensors, as tensors on the device."""
        return tree_map(lambda leaf: torch.as_tensor(leaf, device=self.device), values)

    def on_arrays(self, function: Callable[[Tree], Tree], arrays: Tree) -> Tree:
        """The result of a tensor function, as arrays."""
        return tree_map(lambda leaf: leaf.numpy(force=True), function(self.tensors(arrays)))

    def builders(self) -> dict[str, Builder]:
        """The ways to run a record, fastest first."""
        if self.interpret:
            return {"the record": programs.interpret}
        if self.device.type == "cpu":
            return {"the tuned compiler": cpu_library.load, "plain Inductor": inductor.load}
        compiled = (
            {"a compiled CUDA graph": functools.partial(cuda_graph.capture, compile=True)} if self.compile else {}
        )
        return compiled | {"a plain CUDA graph": functools.partial(cuda_graph.capture, compile=False)}

    def fall_back(self, reason: str) -> None:
        if self.strict:
            raise UserError(f"compile=true, but {reason}\nPass compile=auto to run this part eagerly.")
        self.say_once(f"Running eagerly, which is slower, because {reason}")

    def say_once(self, message: str) -> None:
        if message not in self.fallbacks:
            self.fallbacks.add(message)
            log.warning("%s", message)


class Compiled:
    """A function of trees of tensors, compiled for each set of shapes that it meets.

    Every call computes what an eager one would. Tensors that it was not given, such as weights, may change in place at
    no cost. When a Python value that it reads has changed, it is recorded again.
    """

    def __init__(self, function: Callable[..., Tree], accelerator: Accelerator, can_wait: bool) -> None:
        self._accelerator = accelerator
        self._function, self._can_wait = function, can_wait
        self._variants: dict[Any, _Variant] = {}

    def __call__(self, *arguments: Tree) -> Tree:
        # Compiled code checks nothing, so whatever decides how it reads its inputs is part of the key.
        inputs: list[Tensor] = []
        layout: list[Any] = [self._accelerator.compile]
        _describe(arguments, inputs, layout)
        key = tuple(layout)
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = self._new_variant(bound=False)
        return tree_map(Tensor.clone, variant.call(arguments, inputs))

    def bind(self, *arguments: Tree) -> Callable[[], Tree]:
        """A call with these same contiguous tensors every time, which spares most checks. It may reuse its result."""
        return functools.partial(self._new_variant(bound=True).call, arguments, leaves(arguments))

    def loop(self) -> Callable[[int], None]:
        """For a function with no arguments or result: makes so many calls in a row."""
        return self._new_variant(bound=True).repeat

    def _new_variant(self, *, bound: bool) -> _Variant:
        accelerator = self._accelerator
        if accelerator.compile or accelerator.cuda_graphs:
            return _Variant(self._function, accelerator, self._can_wait, bound)
        kind = _Replay if accelerator.replayed is None else _ReplayWhileCompiling
        return kind(self._function, accelerator, False, bound)


def _describe(tree: Tree, inputs: list[Tensor], layout: list[Any]) -> None:
    named = isinstance(tree, dict)
    layout.append(tuple(tree) if named else len(tree))
    for value in tree.values() if named else tree:
        if type(value) is Tensor or not isinstance(value, dict | tuple):
            inputs.append(value.contiguous())
            layout += value.shape, value.dtype
        else:
            _describe(value, inputs, layout)


class _Variant:
    """The function at one set of shapes."""

    _exact = False

    def __init__(self, function: Callable[..., Tree], accelerator: Accelerator, can_wait: bool, bound: bool) -> None:
        self._function, self._accelerator, self._bound = function, accelerator, bound
        self._on_cpu = accelerator.device.type == "cpu"
        self._waits, self._prepared = can_wait and self._on_cpu and not accelerator.interpret, False
        self._eager_calls: float = 0
        self._changes = collections.Counter(accelerator.changes)
        self._run: Call | None = None
        self._result: Tree = None
        self._guards, self._epoch = Guards(), -1
        self._holds = self._holds_within_epoch = self._guards.test()

    def call(self, arguments: Tree, inputs: list[Tensor]) -> Tree:
        if self._run is not None:
            if self._holds_within_epoch() if self._epoch == self._accelerator.epoch else self._holds():
                self._epoch = self._accelerator.epoch
                self._run(inputs)
                return self._result
            self._count_changes(self._guards.broken())
        if self._eager_calls or (self._prepared and self._accelerator.starting):
            self._eager_calls -= bool(self._eager_calls)
            return self._function(*(arguments if self._on_cpu else self._on_device(arguments)))
        return self._record(arguments, inputs)

    def repeat(self, times: int) -> None:
        """A program changes no Python value, so once its guards have held, they hold until other code runs."""
        for done in range(1, times + 1):
            self.call((), [])
            if (run := self._run) is not None:
                for _ in range(done, times):
                    run([])
                return

    def _record(self, arguments: Tree, inputs: list[Tensor]) -> Tree:
        """An eager call. Where it can be compiled it is undone and made again, so that all calls round alike."""
        watch, exchange = Watch(self._function), Exchange.current.get()
        with exchange.taping() if exchange else nullcontext():
            recording = observe(
                self._function, self._on_device(arguments), self._accelerator.device, watch, unroll=self._exact
            )
        reason = recording.refusal or watch.refusal(recording.reached)
        self._guards, self._holds, self._epoch = watch.guards, watch.guards.test(), -1
        self._holds_within_epoch = watch.guards.test(by_plugin=True) if self._bound else self._holds
        written = [] if reason or self._holds() else watch.guards.broken()
        reason = reason or self._why_unsteady(written)
        if not reason and self._waits and self._accelerator.starting:
            self._prepared = True
            cpu_library.prepare(recording.program, inputs, torch.get_num_threads())
        elif reason := reason or self._build(recording, inputs, exchange):
            self._eager_calls = math.inf
            self._fall_back(reason)
        result = recording.result if self._run is None or exchange else self._result
        if exchange and exchange.all_repeat(self._run is not None) and self._run is not None:
            recording.undo()
            self._run(inputs)
            result = self._result
        if written:  # no program repeats a write, so this record is spent
            self._count_changes(written)
        return result

    def _why_unsteady(self, written: list[Guard]) -> str | None:
        for guard in (guard for guard in written if not guard.blank):
            return f"{guard.site.says('changes {} as it runs')}\n{_KEEP_IN_A_TENSOR}"
        for site in (site for site in self._guards.sites() if self._changes[site.key] > _MOST_CHANGES):
            return f"{site.says('uses {}, which keeps changing')}\n{_KEEP_IN_A_TENSOR}"
        return None

    def _count_changes(self, broken: list[Guard]) -> None:
        self._run, saved = None, self._accelerator.changes
        for key, guard in {guard.site.key: guard for guard in broken}.items():
            self._changes[key] += 1
            if not (guard.blank or self._exact):  # a cache is filled again after a resume
                saved[key] = max(saved.get(key, 0), self._changes[key])

    def _build(self, recording: Recording, inputs: list[Tensor], exchange: Exchange | None) -> str | None:
        """Make the recorded call again with the fastest builder that gets it right, or say why none does."""
        check, failures = Check(recording, inputs), list[str]()
        for name, build in self._builders().items():
            try:
                with exchange.rehearsing() if exchange else nullcontext():
                    check.run(run := build(recording.program, inputs), exactly=self._exact)
            except cpu_library.NoCompiler as error:
                return str(error)
            except Exception as error:
                check.restore()
                failures.append(f"{name} failed: {next(iter(str(error).strip().splitlines()), type(error).__name__)}")
                continue
            if exchange:  # only the eager outcome is the same in every learner
                check.restore()
            if failures:
                self._accelerator.say_once(f"Using {name}, since {failures[0]}")
            self._run, self._result = run, recording.program.result
            return None
        return " And ".join(failures)

    def _builders(self) -> dict[str, Builder]:
        return self._accelerator.builders()

    def _fall_back(self, reason: str) -> None:
        self._accelerator.fall_back(reason)

    def _on_device(self, arguments: Tree) -> Tree:
        return tree_map(lambda tensor: tensor.to(self._accelerator.device).contiguous(), arguments)


class _Replay(_Variant):
    """It equals eager code, so the user is told nothing of it, and a checkpoint holds nothing."""

    _exact = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._eager_calls = self._accelerator.replay_after

    def _builders(self) -> dict[str, Builder]:
        return {"a replay": replay.load}

    def _fall_back(self, reason: str) -> None:
        pass


class _ReplayWhileCompiling(_Replay):
    """Threads that shared a core with the compiler would wait for each other at every operation."""

    _threads = 1

    def call(self, arguments: Tree, inputs: list[Tensor]) -> Tree:
        self._threads = torch.get_num_threads()
        with one_thread() if self._threads > 1 else nullcontext():
            return super().call(arguments, inputs)

    def _build(self, recording: Recording, inputs: list[Tensor], exchange: Exchange | None) -> str | None:
        assert self._accelerator.replayed is not None
        self._accelerator.replayed[id(self)] = recording.program, inputs, self._threads
        return super()._build(recording, inputs, exchange)
