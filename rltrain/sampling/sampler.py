"""Steps envs with policies, and returns whole fragments."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, cast

import torch

from rltrain.accelerate import Accelerator
from rltrain.policy.lineup import Lineup
from rltrain.policy.module import PolicyModule
from rltrain.protocols import EnvRequest, EnvSource, Sample, TensorBatch
from rltrain.sampling.episode_stats import info_metrics
from rltrain.sampling.lane import Lane
from rltrain.sampling.settings import SamplerSettings
from rltrain.sampling.tensor_lane import TensorLane
from rltrain.spaces import has_image
from rltrain.support.seeding import derive_seed
from rltrain.support.threads import one_thread

_FEW_WEIGHTS, _LIGHT_ACTING = 2**19, 2**24  # of a policy, and that times the envs
_FEWEST_TICKS = 8  # that are worth changing the number of threads for


class Sampler:
    """Steps envs with policies, and cuts each fragment into `Episodes`. Runners that step envs are built on it."""

    def __init__(
        self,
        source: EnvSource,
        policies: Mapping[str, PolicyModule],
        lineup: Lineup,
        settings: SamplerSettings,
        accelerator: Accelerator,
    ) -> None:
        self._policies, self._settings, self._accelerator, self._env_name = policies, settings, accelerator, source.name
        self._agents, self._seats = list(lineup.seatings[0]), lineup.seats(settings.num_envs, settings.first_env)
        reads_infos = any(name.startswith("infos") for policy in self._seats for name in policies[policy].columns)
        request = EnvRequest(
            num_envs=settings.num_envs,
            groups=list(self._seats.values()),
            horizon=None if settings.soft_horizon else settings.horizon,
            infos=reads_infos or bool(info_metrics(settings.info_metrics)),
            kwargs=settings.env_kwargs,
            device=str(accelerator.device),
            company=settings.company,
        )
        self.envs = source.make(request)
        self._lanes: list[Lane] = []
        self._seed, self._whole = 0, True
        modules = [policies[name] for name in self._seats]
        weights = sum(weight.numel() for module in modules for weight in module.parameters())
        self._acts_lightly = (
            getattr(self.envs, "pure", True)  # a simulator on tensors may want the threads itself
            and settings.num_envs > 1
            and weights < min(_FEW_WEIGHTS, _LIGHT_ACTING / settings.num_envs)
            and not any(has_image(module.spaces.observation) for module in modules)
        )

    def reset(self, seed: int) -> None:
        """Start new episodes in every env."""
        self._seed = seed
        game: dict[str, Any] = {"agents": self._agents, "turn_based": self.envs.turn_based, "env_name": self._env_name}
        actors = {lane.actor.module: lane.actor for lane in self._lanes}  # each may hold a CUDA graph
        earlier = self._lanes[0].ticks if self._lanes and isinstance(self._lanes[0], TensorLane) else None
        self._lanes = [
            (TensorLane if hasattr(type(self.envs), "advance") else Lane)(
                policy := self._policies[name],
                seats,
                self._settings,
                self._accelerator,
                actors.pop(policy, None),
                seed=seed,
                **game,
            )
            for name, seats in self._seats.items()
        ]
        for arrivals in self.envs.reset(derive_seed(seed, "envs")):
            self._lanes[arrivals.group].receive(arrivals)
        if isinstance(lane := self._lanes[0], TensorLane):
            lane.attach(cast(TensorBatch, self.envs), self._accelerator, earlier, to_host=not self._settings.on_device)

    def sample(self, ticks: int) -> Sample:
        """Step every env `ticks` times."""
        lanes, envs, steps_before = self._lanes, self.envs, self.envs.env_steps
        self._whole = False
        with self._acting_threads(ticks):
            if isinstance(lanes[0], TensorLane):
                lanes[0].sample(ticks)
                envs.env_steps += ticks * self._settings.num_envs
            else:
                for _ in range(ticks):
                    for arrivals in envs.step([lane.act() for lane in lanes]):
                        lanes[arrivals.group].receive(arrivals)
        episodes, finished = {}, {}
        for lane in lanes:
            episodes[lane.policy], ended = lane.cut()
            if ended is not None:
                finished[lane.policy] = ended
        self._whole = True
        return Sample(episodes, finished, envs.env_steps - steps_before)

    def _acting_threads(self, ticks: int) -> contextlib.AbstractContextManager[None]:
        """Light work gains nothing from threads, which spin on cores that envs could use. Timing has no say here."""
        is_worth_it = self._acts_lightly and torch.get_num_threads() > 1 and ticks >= _FEWEST_TICKS
        return one_thread() if is_worth_it else contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """After an error in `sample` there are no lanes, and the open episodes will start again."""
        lanes = [{name: part.state_dict() for name, part in lane.parts.items()} for lane in self._lanes if self._whole]
        return {"envs": self.envs.state_dict(), "lanes": lanes, "seed": self._seed, "env_steps": self.envs.env_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call `reset` first."""
        restored = self.envs.restore(state["envs"])
        self.envs.env_steps = state["env_steps"]
        if not (restored and state["lanes"]):
            why = "can be neither restored nor replayed" if state["lanes"] else "had failed"
            logging.getLogger("rltrain").warning("%s %s, so its open episodes start again.", self._env_name, why)
            self.reset(derive_seed(state["seed"], state["env_steps"]))
            return
        self._seed = state["seed"]
        for lane, saved in zip(self._lanes, state["lanes"], strict=True):
            for name, part in lane.parts.items():
                part.load_state_dict(saved[name])
