"""Single Gymnasium envs: a registered id, or a class or factory of the user's."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from rltrain import TensorEnv, UserError, as_gymnasium
from rltrain.errors import install_hint
from rltrain.protocols import Agent, BatchedEnv, EnvRequest
from rltrain.spaces import MASK, Spaces
from rltrain_plugins.envs import adapters, contract, factories, snapshot
from rltrain_plugins.envs.coercion import as_meant, signature
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.isolation import is_isolated
from rltrain_plugins.envs.looping import LoopingEnv
from rltrain_plugins.envs.native import NativeEnv
from rltrain_plugins.envs.spreading import SpreadingEnv

_FEWEST_NATIVE_ENVS = 4  # below this, a loop over single envs is the faster
_LIMIT = "max_episode_steps"


class GymnasiumSource:
    def __init__(self, config: GymnasiumConfig, maker: Callable[..., Any] | None, *, probe: Any = None) -> None:
        """`probe` is what `construct` has returned, if the caller has one. It is closed here."""
        self._config = config
        self.name = getattr(maker, "__qualname__", repr(maker)) if maker else str(config.id)
        self._target: Any = maker or factories.find(str(config.id), lambda: gym.registry)
        if not callable(self._target) and not isinstance(self._target, gym.envs.registration.EnvSpec):
            raise UserError(f"The env must be a class or a factory, so that copies can be made, not {self._target!r}.")
        self._wrappers = [factories.wrapper(entry, "gymnasium.wrappers") for entry in config.wrappers]
        with self._wrapped(construct(config, self._target) if probe is None else probe, {}) as env:
            _check_parts(env, config)
            self.time_limit, made = _time_limit(env), snapshot.read(env)
            added = self._adapters(env)
            for adapt in added:
                env = adapt(env)
            self._spaces = Spaces(env.observation_space, env.action_space, mask_from_info=self._mask_from_info)
        self._wrappers += added
        self._sibling: snapshot.Reading = [*({} for _ in added), *made]
        as_registered = not (config.kwargs or self._wrappers)
        self.spec = (
            self._target if as_registered and isinstance(getattr(self._target, "entry_point", None), str) else None
        )

    def _adapters(self, env: gym.Env) -> list[Callable[[gym.Env], gym.Env]]:
        config, space, (_, info) = self._config, env.observation_space, contract.reset(env, 0)
        found: list[Callable[[gym.Env], gym.Env]] = []
        if texts := adapters.text_entries(space):
            logging.getLogger("rltrain").warning("The policy does not see %s of %s, which is text.", texts, self.name)
            found.append(adapters.without_text)
        if config.privileged:
            found.append(functools.partial(adapters.Privileged, keys=config.privileged))
        has_method = any(callable(getattr(layer, adapters.MASK_METHOD, None)) for layer in factories.layers(env))
        in_info, by_method = config.info_mask and MASK in info, config.method_mask and has_method
        in_observation = isinstance(space, gym.spaces.Dict) and MASK in space.spaces
        self._mask_from_info = (in_info or by_method) and not in_observation
        if self._mask_from_info:
            example = info[MASK] if in_info else factories.call_all([env], adapters.MASK_METHOD)[0]
            found.append(functools.partial(adapters.MaskInObservation, example=example, from_method=not in_info))
        return found

    def agents(self) -> Mapping[Agent, Spaces]:
        return {None: self._spaces}

    def make(self, request: EnvRequest) -> BatchedEnv:
        kwargs = dict(request.kwargs)
        if self._can_be_native(request):
            vector = gym.make_vec(self._target, request.num_envs, **self._config.kwargs | kwargs)
            self._check_spaces(vector.single_observation_space, vector.single_action_space)
            return NativeEnv(vector, infos=request.infos)
        envs = factories.make_many(lambda: self._make_one(kwargs), request.num_envs)
        self._check_spaces(envs[0].observation_space, envs[0].action_space)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UserError(f"{self.name} returned the same env twice. A factory must make a new one at each call.")
        sibling, bits = None if kwargs else self._sibling, self._config.seed_bits
        options: dict[str, Any] = {"horizon": request.horizon, "infos": request.infos, "sibling": sibling}
        processes, company = self._config.processes, request.company
        if processes == 1 or len(envs) == 1 or company == "samplers" or (company == "jobs" and not processes):
            return LoopingEnv(envs, seed_bits=bits, **options)
        obstacle = "a callback or logger could hold on to their parts" if company == "callbacks" else None
        if not is_isolated(envs[0], self._target, self._wrappers):
            obstacle = f"{self.name} is not known to share no state and to survive a fork"
        return SpreadingEnv(envs, processes=processes, obstacle=obstacle, seed_bits=bits, **options)

    def _can_be_native(self, request: EnvRequest) -> bool:
        """A native env can neither reset one member at a horizon nor take single-env wrappers."""
        spec = self._target
        if callable(spec) or spec.vector_entry_point is None or request.num_envs < _FEWEST_NATIVE_ENVS:
            return False
        wrapped = self._wrappers or spec.additional_wrappers
        if not self._config.native or wrapped or request.horizon:
            return False
        # Some vector entry points (Atari's) preprocess by themselves, and so are another env than the id names.
        try:
            vector = gym.make_vec(spec, 1, **self._config.kwargs | dict(request.kwargs))
        except TypeError:
            return False
        vector.close()
        return vector.single_observation_space == self._spaces.observation

    def _check_spaces(self, observation: gym.Space, action: gym.Space) -> None:
        if not self._spaces.fits(spaces := Spaces(observation, action)):
            raise UserError(
                f"This {self.name} has {spaces}, but the policy is for {self._spaces}. "
                "Keep eval.env_kwargs from changing them."
            )

    def _make_one(self, overlay: Mapping[str, Any]) -> gym.Env:
        return self._wrapped(construct(self._config, self._target, overlay), overlay)

    def _wrapped(self, env: Any, overlay: Mapping[str, Any]) -> gym.Env:
        if isinstance(env, TensorEnv):  # for the sake of Gymnasium's wrappers
            env = as_gymnasium(env)
        if not isinstance(env, gym.Env):
            hint = "Derive it from that class. For PettingZoo, pass env=pettingzoo."
            raise UserError(f"The env is a {type(env).__name__}, not a gymnasium.Env. {hint}")
        if _lacks_limit(self._target) and (limit := (self._config.kwargs | dict(overlay)).get(_LIMIT)):
            env = gym.wrappers.TimeLimit(env, limit)
        for wrap in self._wrappers:
            env = wrap(env)
        return env


def construct(config: GymnasiumConfig, target: Any, overlay: Mapping[str, Any] | None = None) -> Any:
    """Whatever a factory or a registered spec gives for the configured kwargs, before any wrapper of the config's."""
    kwargs = config.kwargs | dict(overlay or {})
    if not callable(target):
        return _make_registered(target, kwargs)
    if _lacks_limit(target):
        kwargs.pop(_LIMIT, None)
    factories.check_kwargs(target, list(kwargs), "env")
    return target(**as_meant(target, kwargs))


def _lacks_limit(target: Any) -> bool:
    return callable(target) and _LIMIT not in signature(target).parameters


def _check_parts(env: gym.Env, config: GymnasiumConfig) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise UserError(f"{type(env.unwrapped).__name__} must set self.{name} to a space of gymnasium.spaces.")
    for layer in () if config.own_statistics else factories.layers(env):
        if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
            raise UserError(
                f"The wrapper {type(layer).__name__} keeps statistics in each env, which evaluation and a loaded "
                "policy would lack. Leave it out: normalize=true, the default, saves such statistics with the policy."
            )


def _time_limit(env: Any) -> int | None:
    try:
        return env.get_wrapper_attr("_max_episode_steps")
    except AttributeError:
        return None


def _make_registered(spec: Any, kwargs: dict[str, Any]) -> gym.Env:
    try:
        creator = (
            spec.entry_point if callable(spec.entry_point) else gym.envs.registration.load_env_creator(spec.entry_point)
        )
        factories.check_kwargs(creator, [name for name in kwargs if name not in (_LIMIT, "disable_env_checker")], "env")
        # By spec, `make` would rebuild the spec's own time limit in place of the one in kwargs.
        gym.registry.setdefault(spec.id, spec)
        return gym.make(spec.id, **{"disable_env_checker": True} | as_meant(creator, kwargs))
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        extra = next((name for name in ("mujoco", "box2d") if f"gymnasium.envs.{name}" in str(spec.entry_point)), None)
        if extra is None:
            raise
        raise UserError(f"{spec.id} needs {extra}, which is not installed. {install_hint(extra)}") from error
