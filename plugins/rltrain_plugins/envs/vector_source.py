"""A user's own vector env: who gets which simulator, and how many are made."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from rltrain import UserError
from rltrain.protocols import Agent, BatchedEnv, EnvRequest
from rltrain.spaces import Spaces
from rltrain_plugins.envs import factories, simulators
from rltrain_plugins.envs.coercion import signature
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.gymnasium_source import construct
from rltrain_plugins.envs.rounds import Rounds
from rltrain_plugins.envs.simulated import SimulatedBatch, SimulatedEnv
from rltrain_plugins.envs.vector_steps import Completed

_UNASKED = 10  # as many as an evaluation has by default, so that it can take them over
_LIMIT = "max_episode_steps"
_NORMALIZERS = gym.wrappers.vector.NormalizeObservation | gym.wrappers.vector.NormalizeReward


def takes_num_envs(config: GymnasiumConfig, target: Any) -> bool:
    """Whether the run may choose the count. One that the user has bound stays."""
    bound = config.kwargs | getattr(target, "keywords", {})
    return callable(target) and "num_envs" in signature(target).parameters and "num_envs" not in bound


class VectorSource:
    """`made` is what `target` has returned already. Without a `target` it is the user's instance, and stays open."""

    def __init__(self, config: GymnasiumConfig, target: Any, name: str, made: Any = None) -> None:
        if target is None and config.kwargs:
            raise UserError(f"env.kwargs cannot reach {name}, which is made already. Pass its class or a factory.")
        self._config, self._target, self.name = config, target, name
        self._wrappers = [factories.wrapper(entry, "gymnasium.wrappers.vector") for entry in config.wrappers]
        self.only_one = config.only_one or target is None
        """Whether all users get the same simulator."""
        self._sized = made is None
        self._latest: Completed | None = None
        self._kwargs: Mapping[str, Any] = {}
        self._taken = False
        self._spaces: Spaces | None = None
        self.time_limit: int | None = None
        """Like the spaces, it is known once a simulator has been opened, as `agents` and `num_envs` do."""
        if made is not None:
            self._latest = self._adopt(made)

    def __getstate__(self) -> dict[str, Any]:
        """A worker makes its own."""
        return vars(self) | {"_latest": None}

    @property
    def num_envs(self) -> int | None:
        """The env's own count, where a request cannot choose it."""
        self.agents()
        return self._count if self.only_one or not self._sized else None

    def agents(self) -> Mapping[Agent, Spaces]:
        if self._spaces is None:
            self.reserve(_UNASKED, {})
        assert self._spaces is not None
        return {None: self._spaces}

    def reserve(self, num_envs: int, kwargs: Mapping[str, Any]) -> int:
        """Open the simulator that the next `make` will take, and say how many envs it has."""
        latest, changes = self._latest, sorted(set(kwargs) - {"render_mode"})
        if latest is not None and self.only_one:
            if changes:
                raise UserError(
                    f"There is only one {self.name}, so eval.env_kwargs cannot change its {', '.join(changes)}. Leave "
                    "that out, and evaluate afterwards: rltrain eval RUN env.kwargs.NAME=VALUE"
                )
            return latest.num_envs
        spare = None if self._taken else latest
        if spare is not None and self._kwargs == kwargs and (spare.num_envs == num_envs or not self._sized):
            return spare.num_envs
        try:
            made = construct(self._config, self._target, {**kwargs, **({"num_envs": num_envs} if self._sized else {})})
        except Exception as error:
            if isinstance(error, UserError) or self._spaces is None or changes:
                raise
            if latest is None:
                error.add_note(f"If {self.name} can be made only once in a process, pass env.only_one=true.")
                raise
            logging.getLogger("rltrain").warning("A second %s could not be made (%r).", self.name, error)
            self.only_one = True
            return latest.num_envs
        self._latest, self._kwargs, self._taken = self._adopt(made, num_envs), kwargs, False
        if spare is not None:
            spare.close()
        return self._latest.num_envs

    def make(self, request: EnvRequest) -> BatchedEnv:
        count = self.reserve(request.num_envs, request.kwargs)
        if count < request.num_envs:
            raise UserError(
                f"{self.name} has {count} envs, and {request.num_envs} are asked for. "
                f"Pass runner.num_envs={count} and eval.num_envs={count}."
            )
        env, self._taken = self._latest, True
        assert env is not None
        limits = [request.horizon, self._added_limit(request.kwargs)]
        horizon = min(filter(None, limits), default=None)
        own_limit = simulators.time_limit(env)
        horizon = None if horizon and own_limit and own_limit <= horizon else horizon
        whole = horizon is None and count == request.num_envs
        watched = request.infos or "render_mode" in request.kwargs
        on_tensors = whole and not watched and SimulatedBatch.suits(env, request.device)
        kind = SimulatedBatch if on_tensors else SimulatedEnv
        envs = kind(env, functools.partial(self._release, env), infos=request.infos)
        return envs if whole else Rounds(envs, request.num_envs, horizon)

    def close(self) -> None:
        if self._latest is not None and self._target is not None:
            self._latest.close()
        self._latest = None

    def _release(self, env: Completed) -> None:
        if env is not self._latest:
            env.close()
        elif not self.only_one:
            self.close()

    def _added_limit(self, overlay: Mapping[str, Any]) -> int | None:
        """A time limit in the kwargs that the factory does not take."""
        own = not callable(self._target) or _LIMIT in signature(self._target).parameters
        return None if own else (self._config.kwargs | dict(overlay)).get(_LIMIT)

    def _adopt(self, made: Any, asked: int | None = None) -> Completed:
        if not simulators.is_vector_env(made):
            raise UserError(
                f"{self.name} takes num_envs, so it must return a vector env, and it returned a {type(made).__name__}. "
                "Derive that from gymnasium.vector.VectorEnv, or rename the parameter."
            )
        with contextlib.ExitStack() as refused:
            if self._target is not None and hasattr(made, "close"):
                refused.callback(made.close)
            simulator = simulators.Simulator(made, self.name, self._config.autoreset)
            if self._sized and simulator.num_envs != asked:
                raise UserError(
                    f"{self.name} was given num_envs={asked}, and has {simulator.num_envs} envs. "
                    "Give that argument as env.kwargs.num_envs, and the run takes the count that results."
                )
            env = Completed(self._wrapped(simulator), self._config, self.name)
            if self._spaces is None:
                self._spaces, self._count, self.device = env.spaces, env.num_envs, env.device
                self.time_limit = min(filter(None, [simulators.time_limit(env), self._added_limit({})]), default=None)
            elif not self._spaces.fits(env.spaces):
                raise UserError(
                    f"This {self.name} has {env.spaces}, but the policy is for {self._spaces}. "
                    "Keep eval.env_kwargs from changing them."
                )
            refused.pop_all()
        self.only_one |= simulator.only_one
        if self._sized:
            self._count = env.num_envs
        return env

    def _wrapped(self, env: gym.vector.VectorEnv) -> gym.vector.VectorEnv:
        for entry, wrap in zip(self._config.wrappers, self._wrappers, strict=True):
            try:
                env = wrap(env)
            except (AssertionError, TypeError, ValueError) as error:
                raise UserError(
                    f"The wrapper {entry} does not take {self.name}: {error} A vector env needs vector wrappers that "
                    f"allow its autoreset mode, {env.metadata['autoreset_mode'].name}."
                ) from error
        keepers = [type(layer).__name__ for layer in factories.layers(env) if isinstance(layer, _NORMALIZERS)]
        keepers += [f"that holds {name}" for name in ("obs_rms", "return_rms") if simulators.members_have(env, name)]
        if keepers and not self._config.own_statistics:
            raise UserError(
                f"The wrapper {keepers[0]} keeps statistics of its own, which evaluation and a loaded policy would "
                "lack. Leave it out: normalize=true, the default, saves such statistics with the policy."
            )
        return env
