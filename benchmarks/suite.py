"""The tasks that the defaults are held to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    steps: int
    random: float
    """The return of random play."""
    mark: float
    """What settings that were tuned for this env have reached."""

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env}"

    @property
    def overrides(self) -> list[str]:
        return [f"algorithm={self.algorithm}", f"env.id={self.env}", f"stop.env_steps={self.steps}"]

    def score(self, episode_return: float) -> float:
        return (episode_return - self.random) / (self.mark - self.random)


SUITE = [
    Task("ppo", "CartPole-v1", 100_000, 23, 500),
    Task("ppo", "Acrobot-v1", 300_000, -487, -74),
    Task("ppo", "Pendulum-v1", 100_000, -1246, -172),
    Task("ppo", "MountainCarContinuous-v0", 200_000, -33, 88),
    Task("ppo", "LunarLander-v3", 1_000_000, -227, 242),
    Task("ppo", "HalfCheetah-v5", 1_000_000, -274, 5819),
    Task("ppo", "Hopper-v5", 1_000_000, 25, 2410),
    Task("ppo", "Walker2d-v5", 1_000_000, 2, 3479),
    Task("ppo", "Ant-v5", 1_000_000, -55, 3258),
    Task("dqn", "CartPole-v1", 50_000, 23, 500),
    Task("dqn", "Acrobot-v1", 100_000, -487, -77),
    Task("dqn", "MountainCar-v0", 120_000, -200, -101),
    Task("dqn", "LunarLander-v3", 100_000, -227, 154),
    Task("sac", "Pendulum-v1", 20_000, -1246, -157),
    Task("sac", "MountainCarContinuous-v0", 50_000, -33, 95),
    Task("sac", "HalfCheetah-v5", 100_000, -274, 6156),
]
_BY_NAME = {task.name: task for task in SUITE}
ONLINE_UNITS = [_BY_NAME[name] for name in ("ppo-CartPole-v1", "dqn-CartPole-v1", "sac-Pendulum-v1")]
OFFLINE_UNITS = [Task(algorithm, "Pendulum-v1", 0, -1246, -157) for algorithm in ("iql", "cql", "bc")]
RARE_FAILURES = [_BY_NAME[name] for name in ("ppo-Pendulum-v1", "dqn-CartPole-v1")]
PROBLEM_STEPS = {"ppo": 300_000, "sac": 50_000, "dqn": 50_000, "iql": 0}
