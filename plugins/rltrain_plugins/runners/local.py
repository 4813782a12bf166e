"""Steps the envs in the trainer's own process."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rltrain import PolicyModule, Sampler, SamplerSettings, UserError, derive_seed, setting
from rltrain.protocols import Agent, Lineup, RunnerSetup, Sample
from rltrain.spaces import Spaces


@dataclass(kw_only=True)
class LocalConfig:
    num_envs: int = setting(16, "Envs that step side by side", at_least=1, at_most=2**20)
    fragment_length: int = setting(64, "Steps of each env in an iteration", at_least=1, at_most=2**20)
    horizon: int | None = setting(None, "End episodes after this many steps", at_least=1)
    soft_horizon: bool = setting(False, "At the horizon, end the reported episode but do not reset the env")
    no_done_at_end: bool = setting(False, "Bootstrap after terminations too, as after time limits")

    def __post_init__(self) -> None:
        if self.soft_horizon and self.horizon is None:
            raise UserError("runner.soft_horizon=true needs a horizon. Pass runner.horizon=1000, say.")


class LocalRunner:
    def __init__(self, config: LocalConfig, setup: RunnerSetup) -> None:
        if setup.env is None:
            raise UserError("This runner steps an env, and none is set. Pass env.id=CartPole-v1, say.")
        self._config, self._setup, self._source = config, setup, setup.env
        self.steps_per_action, self.horizon = config.num_envs, config.horizon
        self.fragment_length = config.fragment_length
        self._sampler: Sampler | None = None

    def agents(self) -> Mapping[Agent, Spaces]:
        return self._source.agents()

    def sampler_settings(self) -> SamplerSettings:
        return SamplerSettings(
            num_envs=self.steps_per_action,
            horizon=self._config.horizon,
            soft_horizon=self._config.soft_horizon,
            no_done_at_end=self._config.no_done_at_end,
            info_metrics=self._setup.config.metrics.info,
        )

    def start(self, policies: Mapping[str, PolicyModule], lineup: Lineup) -> None:
        accelerator = next(iter(policies.values())).accelerator
        on_device = type(self).sample is LocalRunner.sample  # another `sample` may expect arrays
        settings = replace(self.sampler_settings(), company=self._setup.company, on_device=on_device)
        self._sampler = Sampler(self._source, policies, lineup, settings, accelerator)
        self._sampler.reset(derive_seed(self._setup.config.seed, "runner"))

    @property
    def sampler(self) -> Sampler:
        assert self._sampler is not None, "start the runner first"
        return self._sampler

    def sample(self) -> Sample:
        return self.sampler.sample(self._config.fragment_length)

    def sync(self) -> None:
        """It acts with the learners' own weights."""

    def evaluate(self) -> dict[str, float]:
        return {}

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.sampler.envs.call(method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.envs.close()
