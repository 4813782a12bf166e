"""The settings that belong to no plugin, and the typed whole."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rltrain.config.dataset import DatasetConfig
from rltrain.config.references import KeyPath, check_set
from rltrain.config.registry import Plugin
from rltrain.support.fields import setting


@dataclass(kw_only=True)
class StopConfig:
    env_steps: int | None = setting(None, "Stop after this many env steps", at_least=1)
    updates: int | None = setting(None, "Stop after this many minibatch updates", at_least=1)
    episode_return: float | None = setting(None, "Stop when the mean training or evaluation return reaches this")
    seconds: float | None = setting(None, "Stop after this much training time", above=0)
    default_steps: int = setting(100_000, "The budget when no other is set", at_least=1)


@dataclass(kw_only=True)
class EvalConfig:
    episodes: int = setting(10, "Episodes in each evaluation; 0 turns evaluation off", at_least=0)
    every_steps: int | None = setting(None, "Also evaluate during training, this often", at_least=1)
    num_envs: int = setting(10, "Evaluation envs that run side by side", at_least=1, at_most=2**20)
    env_kwargs: dict[str, Any] = setting({}, "Laid over env.kwargs for the evaluation envs")
    explore: bool = setting(False, "Sample actions instead of taking the greedy ones")
    horizon: int | None = setting(None, "Cut evaluation episodes here; by default runner.horizon", at_least=1)
    opponent: str | None = setting(None, "Play each agent against this: random, a run or a rule. Logs win rates")
    gamma: float | None = setting(
        None, "The discount of an estimate from a dataset; by default the algorithm's", at_least=0, at_most=1
    )


@dataclass(kw_only=True)
class WarmStartConfig:
    env_steps: int = setting(20_000, "Steps on which a policy whose weights do not fit is distilled", at_least=1)
    updates: int = setting(2000, "Updates of that distillation", at_least=1)
    critic_updates: int | None = setting(
        None, "Updates before the policy may move; by default a tenth of the run, up to 5,000", at_least=0
    )
    release_updates: int | None = setting(
        None, "Updates over which it is then let go; by default half of the run", at_least=0
    )


@dataclass(kw_only=True)
class CheckpointConfig:
    enabled: bool = setting(True, "Save all that `rltrain resume` needs")
    every_seconds: float = setting(120.0, "Time between checkpoints", at_least=0)
    keep: int = setting(3, "How many of the latest to keep", at_least=1)


@dataclass(kw_only=True)
class PolicyConfig:
    agents: list[str] = setting([], "Agent ids or patterns such as adversary_*; by default the policy's name")
    algorithm: str | None = setting(None, "An algorithm other than the run's, such as dqn or random")
    overrides: list[str] = setting([], "Settings of its own, such as algorithm.lr=1e-4")
    load: str | None = setting(None, "A run to take it from", path=True)
    frozen: bool | None = setting(None, "Whether it stays as it is; by default if it is loaded")


@dataclass(kw_only=True)
class SelfPlayConfig:
    pool: int = setting(0, "Earlier snapshots to play against; 0 turns that off", at_least=0)
    every_steps: int = setting(10_000, "Env steps between snapshots", at_least=1)


@dataclass(kw_only=True)
class MetricsConfig:
    every_steps: int = setting(1000, "Steps between rows of metrics", at_least=1)
    window: int = setting(
        20, "Episode means cover at least this many of the latest episodes", at_least=1, at_most=10**7
    )
    info: dict[str, Any] = setting({}, "Info keys to report for each episode, as key: last, sum or mean")


@dataclass(kw_only=True)
class Settings:
    seed: int = setting(0, "Every random generator derives from this", at_least=0)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    threads: int | None = setting(
        None, "CPU threads of a learner; by default as many as an update keeps busy", at_least=1, at_most=1024
    )
    learners: int = setting(1, "Processes that share the envs, the replay and each batch", at_least=1, at_most=4096)
    compile: str = setting("auto", "auto compiles runs long enough to gain", choices=("auto", "true", "false"))
    precision: str = setting("fp32", "bf16 runs the hidden layers in bfloat16", choices=("fp32", "bf16"))
    normalize: bool = setting(True, "Free learning of the units of observations and rewards")
    plugins: list[str] = setting([], "Local files with plugins or env registrations")
    objective: str = setting("eval_return_mean", "The metric that a sweep ranks and searches by; -name minimises it")
    init_from: str | None = setting(None, "A run, or a rule as file.py:name, whose policy to start from", path=True)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)
    policies: dict[str, PolicyConfig] = setting({}, "By name: agents, algorithm, overrides, load, frozen")
    share_policies: bool = setting(True, "Without `policies`, agents with equal spaces share one policy")
    self_play: SelfPlayConfig = field(default_factory=SelfPlayConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    stop: StopConfig = field(default_factory=StopConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)


@dataclass(frozen=True)
class Part:
    """A selected plugin and its checked settings."""

    plugin: Plugin
    config: Any
    references: Mapping[KeyPath, str] = field(default_factory=dict)
    """The settings that are read from the environment, as they were written."""

    def build(self, *arguments: Any) -> Any:
        check_set(self.references, self.plugin.prefix)
        return self.plugin.build(self.config, *arguments)

    @property
    def inherited(self) -> list[str]:
        """The keys of the settings that shape networks or their inputs, which all of a model's and connector's do."""
        prefix, own, every = self.plugin.prefix, dataclasses.fields(self.config), self.plugin.kind != "algorithm"
        return [prefix + item.name for item in own if every or item.metadata.get("inherited")]

    def __str__(self) -> str:
        return f"{self.plugin.kind}={self.plugin.name}"


@dataclass(kw_only=True)
class Config(Settings):
    algorithm: Part
    buffer: Part
    runner: Part
    model: Part
    env: Part
    connector: list[Part]
    logger: list[Part]
    callback: list[Part]
    unset: frozenset[str] = frozenset()
    """The keys that the user left to their defaults."""
    references: Mapping[KeyPath, str] = field(default_factory=dict)
    """As a part's, for the general settings."""

    @property
    def all_references(self) -> dict[KeyPath, str]:
        of_parts = {(*p.plugin.prefix.split(".")[:-1], *k): v for p in self.parts for k, v in p.references.items()}
        return {**self.references, **of_parts}

    @property
    def parts(self) -> list[Part]:
        singles = [self.algorithm, self.buffer, self.runner, self.model, self.env]
        return [*singles, *self.connector, *self.logger, *self.callback]

    @property
    def replays(self) -> bool:
        return "replay" in self.buffer.plugin.gives

    def value(self, key: str) -> Any:
        """A setting that parts share with the core, such as `runner.horizon`; `None` if the selected part lacks it."""
        kind, name = key.split(".")
        return getattr(getattr(self, kind).config, name, None)
