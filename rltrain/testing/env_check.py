"""Tries an env as training would use it, and says what it found."""

import contextlib
import dataclasses
import logging
import signal
import sysconfig
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rltrain.accelerate import Accelerator
from rltrain.accelerate.replay import WORTH_A_RECORD
from rltrain.config import references
from rltrain.config.compatibility import check_needs
from rltrain.config.overriding import with_suggestions
from rltrain.config.problem import Problem
from rltrain.config.schema import Config, PolicyConfig
from rltrain.errors import UserError
from rltrain.persistence.migrations import VERSION
from rltrain.sampling.settings import SamplerSettings
from rltrain.support import states
from rltrain.support.seeding import derive_seed, global_generators, global_state, set_global_state
from rltrain.support.threads import one_thread
from rltrain.testing.random_play import RandomPlay, Seen
from rltrain.training.assembly import problem_of
from rltrain.training.roster import build_policy, build_roster
from rltrain.trees import leaves

_MOST_ENVS = 4  # enough for an env's own vector implementation to be chosen, as in training
_MOST_COMPARED = 500  # steps of each env
_LARGE, _SLOW = 100.0, 200.0  # a value that is not normalised; steps a second
_USE_OWN_GENERATOR = "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random."


@dataclasses.dataclass
class Verdict:
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    errors: list[str] = dataclasses.field(default_factory=list)
    """Training would fail or be wrong. Each names the problem and its fix, as a warning does."""
    warnings: list[str] = dataclasses.field(default_factory=list)


class _OutOfTime(BaseException):
    """An env's own `except Exception` must not swallow it."""


def check_env(config: Config, *, steps: int, seconds: float, timeout: float) -> Verdict:
    """Plays up to `steps` env steps, in about `seconds`. An env that has not answered by `timeout` is given up on."""
    verdict = Verdict({"env": config.value("env.id")})
    try:
        # On a busy machine, waiting for other threads would take most of the time.
        with one_thread(), _limited_to(timeout), global_generators(derive_seed(config.seed, "globals")):
            _Examination(config, verdict).run(steps, seconds)
    except _OutOfTime as error:
        verdict.errors.append(
            f"The check was not done after {timeout:g} s{_place(error)}. If the env is only slow, raise --timeout."
        )
    except UserError as error:
        verdict.errors.append(references.hidden(str(error)))
    except Exception as error:
        said = references.hidden(traceback.format_exception_only(error)[-1].strip())
        verdict.errors.append(f"{said}{_place(error)}. Training would stop there too, with the whole traceback.")
    return verdict


class _Examination:
    def __init__(self, config: Config, verdict: Verdict) -> None:
        self._verdict = verdict
        check_needs(config)
        source = config.env.build(None)
        if source is None:
            raise UserError("There is no env to check. Name one, as in env.id=CartPole-v1 or env.id=maze.py:Maze.")
        verdict.facts["env"] = verdict.facts["env"] or source.name  # an env plugin may have no id
        problem = problem_of(config, source.agents(), source)
        self._source, self._config = source, with_suggestions(config, problem)
        # The run's own policies are built for what they refuse, such as actions that the algorithm cannot take.
        accelerator = Accelerator(compile=False, replay_after=WORTH_A_RECORD)
        roster = build_roster(self._config, source.agents(), accelerator, problem, {})
        self._lineup, random = roster.lineup, PolicyConfig(algorithm="random")
        self._players = {
            name: build_policy(name, random, module.config, None, Problem(spaces=module.spaces), accelerator)
            for name, module in roster.modules.items()
        }
        counts = _MOST_ENVS, self._config.value("runner.num_envs"), getattr(source, "num_envs", None)
        self._settings = SamplerSettings(
            num_envs=min(filter(None, counts)),
            horizon=config.value("runner.horizon"),
            soft_horizon=bool(config.value("runner.soft_horizon")),
            info_metrics=config.metrics.info,
        )

    def run(self, steps: int, seconds: float) -> None:
        with self._playing() as first:
            ticks = first.play(-(-steps // self._settings.num_envs), seconds / 2)
            opening, saved, generators = list(first.digests), first.sampler.state_dict(), global_state()
            with tempfile.TemporaryDirectory() as scratch:  # a checkpoint holds only what its file can
                states.save(Path(scratch, "state"), saved, version=VERSION)
                saved = states.load(Path(scratch, "state"), version=VERSION)
            self._describe(first)
            compared = first.play(min(ticks, _MOST_COMPARED), seconds / 8)
            sequel = first.digests[-compared:]
        repeats = self._check_seeding(opening[: compared + 1])
        with self._playing() as resumed:
            with _unheard():
                resumed.sampler.load_state_dict(saved)
            set_global_state(generators)
            resumed.play(compared)
            self._judge_resume(resumed.restored, resumed.digests[-compared:] == sequel, repeats)
        if self._config.eval.env_kwargs and self._config.eval.episodes:
            with self._playing(env_kwargs=self._config.eval.env_kwargs) as evaluation:
                evaluation.play(compared, seconds / 8)

    @contextlib.contextmanager
    def _playing(self, global_seed: int = 0, **changes: Any) -> Iterator[RandomPlay]:
        """Envs that are made afresh."""
        seed, settings = self._config.seed, dataclasses.replace(self._settings, **changes)
        with (
            global_generators(derive_seed(seed, "globals", global_seed)),
            contextlib.closing(RandomPlay(self._source, self._players, self._lineup, settings)) as play,
        ):
            play.sampler.reset(derive_seed(seed, "runner"))
            yield play

    def _check_seeding(self, opening: list[bytes]) -> bool:
        def repeats(global_seed: int) -> bool:
            with self._playing(global_seed) as again:
                again.play(len(opening) - 1)
                return again.digests == opening

        seeding = "repeats" if repeats(1) else "repeats through global generators" if repeats(0) else "differs"
        self._verdict.facts["seeding"] = seeding
        if seeding == "differs":
            self._verdict.warnings.append(
                f"The same seed and actions gave other steps, so no run can be repeated. {_USE_OWN_GENERATOR}"
            )
        elif seeding != "repeats":
            self._verdict.warnings.append(
                "The env draws from a global generator, so its copies affect one another, and a loaded policy's "
                f"episodes do not follow from reset's seed. {_USE_OWN_GENERATOR}"
            )
        return seeding != "differs"

    def _judge_resume(self, restored: bool, same: bool, repeats: bool) -> None:
        self._verdict.facts["resume"] = "restarts episodes" if not restored else "exact" if same else "differs"
        if not (restored and same) and repeats:
            effect = "go on differently" if restored else "start their open episodes again"
            self._verdict.warnings.append(
                f"After a resume the envs would {effect}: some of their state is out of rltrain's reach. "
                "If the env is yours, give it state_dict() and load_state_dict(state)."
            )

    def _describe(self, play: RandomPlay) -> None:
        speed = play.env_steps / play.env_seconds
        policies = {name: self._summary(name, seen) for name, seen in play.seen.items()}
        self._verdict.facts |= {"env_steps": play.env_steps, "steps_per_second": speed, "policies": policies}
        for name, seen in play.seen.items():
            whose = f"{name}: " if len(policies) > 1 else ""
            for is_error, text in self._problems(seen):
                (self._verdict.errors if is_error else self._verdict.warnings).append(whose + text)
        if speed < _SLOW and self._config.runner.plugin.name == "local":
            self._verdict.warnings.append(
                f"The env is slow: 100,000 steps would take {100_000 / speed / 60:,.0f} minutes. "
                "runner=subprocess steps it on several cores."
            )

    def _summary(self, name: str, seen: Seen) -> dict[str, Any]:
        spaces, spans = self._players[name].spaces, [extent.span for extent in seen.observations if extent.span]
        return {
            "observation_space": str(spaces.observation),
            "action_space": str(spaces.action),
            "observations": [float(np.min(spans)), float(np.max(spans))] if spans else None,
            "rewards": seen.rewards.span,
            "episodes": len(seen.lengths),
            "terminations": seen.terminations,
            "length": _statistics(seen.lengths),
            "return": _statistics(seen.returns),
        }

    def _problems(self, seen: Seen) -> Iterator[tuple[bool, str]]:
        for space, extent in zip(leaves(seen.spaces), seen.observations, strict=True):
            if stray := extent.stray(space):
                # Networks never read a Box's bounds, but a choice that does not exist has no code.
                text = "An observation held {:g}, where its space allows {:g} to {:g}.".format(*stray)
                yield not isinstance(space, Box), f"{text} Widen the observation space, or correct the observation."
        if all(np.all(extent.low == extent.high) for extent in seen.observations):
            yield False, "The observation never changed. Unless the task has one state, return the current one."
        rewards = seen.rewards.span
        equally_long = len(seen.lengths) > 1 and len(set(seen.lengths)) == 1
        if rewards and rewards[0] == rewards[1] and (rewards[0] == 0 or equally_long):
            text = f"Every reward was {rewards[0]:g}, and no episode did better than another."
            yield False, f"{text} If the reward is rare, pay for progress too."
        floats = [e for e, space in zip(seen.observations, leaves(seen.spaces), strict=True) if space.dtype.kind == "f"]
        largest = max((abs(value) for extent in (*floats, seen.rewards) for value in extent.span or ()), default=0)
        if largest > _LARGE and not self._config.normalize:
            yield False, f"Observations or rewards reach {largest:g}, and are not normalised. Pass normalize=true."
        if not (seen.lengths or self._source.time_limit or self._settings.horizon):
            text = "No episode ended, and no time limit is known. Training reports no return until one does."
            yield False, f"{text} If the env is endless, pass runner.horizon=1000, say."
        if len(seen.lengths) == seen.terminations >= 8 and len(set(seen.lengths)) == 1 and seen.lengths[0] >= 10:
            text = f"Every episode terminated after exactly {seen.lengths[0]} steps."
            yield False, f"{text} If that is a time limit which the observation does not show, return truncated=True."


def _statistics(values: list[Any]) -> dict[str, float] | None:
    return {f.__name__: float(f(values)) for f in (np.mean, np.std, np.min, np.max)} if values else None


def _place(error: BaseException) -> str:
    """The innermost line of the user's own code, or else of any."""
    others = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [f for f in frames if not f.filename.startswith(others) and "rltrain_plugins" not in f.filename]
    return "".join(f", in {f.name} at {f.filename}:{f.lineno}" for f in (own or frames)[-1:])


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    """The verdict says what the sampler would."""
    log = logging.getLogger("rltrain")
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was


@contextlib.contextmanager
def _limited_to(seconds: float) -> Iterator[None]:
    """Where there are alarms. It rings again every few seconds, since closing a stuck env may stick too."""
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(number: int, frame: object) -> None:
        raise _OutOfTime

    handler, timer = signal.signal(signal.SIGALRM, ring), signal.setitimer(signal.ITIMER_REAL, seconds, 3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
