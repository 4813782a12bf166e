"""At its end, a run that has not learned says so, with the likely cause and the override to try."""

import math
from pathlib import Path

from rltrain.config.problem import Problem
from rltrain.config.schema import PolicyConfig
from rltrain.support.console import command_line
from rltrain.training.assembly import Assembly
from rltrain.training.history import History, Level
from rltrain.training.progress import Progress
from rltrain.training.roster import build_policy

_FEWEST_STEPS, _FEWEST_UPDATES = 1000, 200  # a shorter run only tries things out
_FIRST_EPISODES = 5
_SURE, _LIKELY = 4.0, 2.0  # standard errors
_STILL_RISING = 0.15  # of the whole gain, in the last fifth of the run; a straight line has 0.22
_BUDGETS = ("env_steps", "updates", "seconds")
_FALLEN = 0.5  # of the whole gain


def diagnose(parts: Assembly, progress: Progress, history: History, directory: Path) -> list[str]:
    """What is wrong and then its likely causes, or nothing."""
    steps = progress.steps
    if steps < (_FEWEST_STEPS if progress.online else _FEWEST_UPDATES) or progress.stop_reason not in _BUDGETS:
        return []
    counter = "env_steps" if progress.online else "updates"
    longer = command_line("resume", directory, f"stop.{counter}={3 * steps}")
    *earlier, last = (history.level(steps * i / 5, steps * (i + 1) / 5) for i in range(5))
    first, best = history.start(_FIRST_EPISODES), max(filter(None, earlier), default=None)
    if first and last and best:
        gain = max(best.mean, last.mean) - first.mean
        if best.above(first, _SURE) and best.above(last, _SURE) and best.mean - last.mean > _FALLEN * gain:
            fell = f"The return fell from {best.mean:.4g} to {last.mean:.4g}. Try a lower learning rate."
            return [] if _has_rivals(parts) else [fell, *_causes(parts, progress)]
        if last.above(first, _SURE):
            rising = last.above(best, _LIKELY) and last.mean - best.mean > _STILL_RISING * gain
            rose = f"The return was still rising, from {best.mean:.4g} to {last.mean:.4g} in the run's last fifth."
            return [f"{rose} To train on: {longer}"] if rising else []
    levels = _beside_random_play(parts, first, last)
    if levels is None or levels[0].above(levels[1], _LIKELY):
        return []
    ours, random = levels
    symptom = f"The policy is no better than random play: it returns {ours.mean:.4g} against {random.mean:.4g}."
    whole = history.level(0, math.inf)
    if whole and whole.error <= 1e-7 * abs(whole.mean):
        return [
            symptom,
            f"The reward never varied: every episode returned {whole.mean:.4g}. Check that the env pays for what you "
            "want. If its reward is rare, pay for progress too, or explore further with algorithm.noise_hold=300 "
            f"algorithm.noise_hold_steps={steps}.",
        ]
    return [symptom, *(_causes(parts, progress) or [f"It may need longer: {longer}"])]


def _has_rivals(parts: Assembly) -> bool:
    """Among several agents, one's gain may be another's loss."""
    return len(parts.roster.policy_of) > 1


def _beside_random_play(parts: Assembly, first: Level | None, last: Level | None) -> tuple[Level, Level] | None:
    """The policy's return and that of random play, where they can be compared."""
    if parts.evaluator is None:
        # A new policy's first episodes are about as good as random ones.
        return (last, first) if first and last and not (_has_rivals(parts) or parts.config.init_from) else None
    ours = parts.evaluator.latest_returns
    if not len(ours) or (_has_rivals(parts) and not parts.config.eval.opponent):
        return None
    stand_ins = {}
    for name in parts.roster.trained:
        module, entry = parts.roster.modules[name], PolicyConfig(algorithm="random")
        problem = Problem(spaces=module.spaces)
        stand_ins[name] = build_policy(name, entry, module.config, None, problem, module.accelerator)
    return Level.of(ours), Level.of(parts.evaluator.returns_of(stand_ins))


def _causes(parts: Assembly, progress: Progress) -> list[str]:
    causes = []
    for name, learner in parts.learners.items():
        prefix = f"{name}/" if len(parts.learners) > 1 else ""
        own = {key.removeprefix(prefix): value for key, value in progress.metrics.items() if key.startswith(prefix)}
        found = learner.module.algorithm.diagnose(own) if learner.updates else ["It made no update. Train for longer."]
        causes += [f"{name}: {cause}" if prefix else cause for cause in found]
    if not parts.config.normalize:
        causes.append("Observations and rewards were left in the env's units. Try normalize=true.")
    return causes
