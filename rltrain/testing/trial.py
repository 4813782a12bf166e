"""What every kind of part must pass: a short run that ends the same when it is killed and resumed."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.core.override_parser.types import Quote, QuotedString

from rltrain.config import compose, typed
from rltrain.config.schema import Config
from rltrain.persistence.saved_run import SavedRun
from rltrain.testing.probe import Probe
from rltrain.training import launch
from rltrain.training.callbacks import Callback
from rltrain.training.run import Run
from rltrain.trees import Tree, leaves, tree_map

_BASE = [f"env.id={Probe.__module__}:Probe", "compile=false", "threads=1", "logger=[]", "eval.episodes=1"]
_LEARNING_ITERATIONS = 4
_MOST_STEPS = 200_000


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def same(first: Tree, second: Tree, *, tolerance: float = 0.0) -> bool:
    def close(a: Any, b: Any) -> bool:
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)

    try:
        return all(leaves(tree_map(close, first, second)))
    except LookupError:  # `second` may have more entries than `first`, but not fewer
        return False


def configured(overrides: Sequence[str]) -> Config:
    return typed.from_composed(compose.compose([*_BASE, *overrides]))


def small(overrides: Sequence[str]) -> list[str]:
    """With small fragments and batches, where the selected parts have such settings and the caller left them."""
    config = configured(overrides)
    sizes = {"runner.num_envs": 2, "runner.fragment_length": 32, "algorithm.batch_size": 64}
    known = [key for key in sizes if config.value(key) is not None]
    return [*(f"{key}={sizes[key]}" for key in known), *overrides]


class _KilledError(Exception):
    pass


class _Script(Callback):
    """Ends the run after a few iterations with updates. If it `kills`, it does so half way, just after a checkpoint."""

    def __init__(self, *, kills: bool = False) -> None:
        super().__init__()
        self._kills, self._iterations = kills, 0

    def on_iteration_end(self, run: Run) -> None:
        self._iterations += run.updates > 0
        if self._kills and self._iterations == _LEARNING_ITERATIONS // 2:
            run.checkpoint()
        elif self._kills and self._iterations > _LEARNING_ITERATIONS // 2:
            raise _KilledError
        elif self._iterations == _LEARNING_ITERATIONS:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"iterations": self._iterations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._iterations = state["iterations"]


class _Recorded(Callback):
    """The run takes records and guards them as a compiled one does, and needs no compiler."""

    def on_start(self, run: Run) -> None:
        (learner,) = run.learners.values()
        self.start = {name: value.cpu().clone() for name, value in _tensors_of(learner.module).items()}
        learner.module.accelerator.interpret, learner.module.accelerator.strict = True, False


@contextlib.contextmanager
def trial(overrides: Sequence[str], *, watch: Callback | None = None, records: bool = True) -> Iterator[SavedRun]:
    """The run that was never stopped, which `watch` has seen. With `records`, a recorded run must match it too."""
    settings = [*_BASE, f"stop.env_steps={_MOST_STEPS}", *small(overrides)]
    with tempfile.TemporaryDirectory() as root:

        def train(name: str, *callbacks: Callback, more: Sequence[str] = ()) -> launch.Result:
            folder = QuotedString(str(Path(root, name)), Quote.single).with_quotes()
            return launch.train([*settings, *more, f"hydra.run.dir={folder}"], callbacks=callbacks)

        result = train("whole", _Script(), *([watch] if watch else []))
        expect(result.updates, f"There was no update in {result.env_steps} env steps.")
        with contextlib.suppress(_KilledError):
            train("killed", _Script(kills=True))
        launch.resume(Path(root, "killed"), callbacks=[_Script()])
        whole, resumed = SavedRun(Path(root, "whole")), SavedRun(Path(root, "killed"))
        expect(
            same(_tensors(whole), _tensors(resumed)),
            "A run that was killed and resumed ended with other weights than one that never stopped. Put all state, "
            "random generators included, in state_dict or in registered buffers, and derive every seed from the run's.",
        )
        if records:
            train("recorded", _Script(), recorded := _Recorded(), more=["compile=true"])
            start, ours, theirs = recorded.start, _tensors(whole), _tensors(SavedRun(Path(root, "recorded")))
            for name in ours:
                off, moved = ((ours[name].double() - other[name]).norm() for other in (theirs, start))
                expect(
                    off <= 0.05 * moved + 1e-6,
                    f"With recorded steps, which are what gets compiled, {name} ends up elsewhere than with eager "
                    "ones. Make losses, layers and connectors functions of their tensors alone.",
                )
        yield whole


def _tensors(run: SavedRun) -> dict[str, torch.Tensor]:
    (module,) = run.modules.values()
    return _tensors_of(module)


def _tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: value for name, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
