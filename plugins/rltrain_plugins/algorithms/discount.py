"""The discount that suits a problem."""

from rltrain import Problem


def usual_gamma(problem: Problem, otherwise: float, *, least: float = 0.96) -> float:
    """It looks a fifth of an episode ahead, as in Hansen et al. 2024, and at most 100 steps."""
    return round(min(0.99, max(least, 1 - 5 / problem.episode_steps)), 4) if problem.episode_steps else otherwise
