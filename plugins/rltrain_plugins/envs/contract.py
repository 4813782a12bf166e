"""What an env's `reset` and `step` must do, and the words for where they do not."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain import UserError

_STEP = "(observation, reward, terminated, truncated, info)"
_UNPACKING = re.compile(r"values to unpack \(expected (\d)|cannot unpack non-iterable")


def reset(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    name = type(env.unwrapped).__name__
    wrong_result = UserError(f"{name}.reset must return (observation, info), as Gymnasium envs do.")
    try:
        result = env.reset(seed=seed)
    except (TypeError, ValueError) as error:
        if re.search(r"unexpected keyword argument '(seed|options)'|reset\(\) missing \d required", str(error)):
            raise UserError(f"{error}. Define it as `def reset(self, *, seed=None, options=None)`.") from None
        if _is_a_wrapper_s_unpacking(error):
            raise wrong_result from None
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise wrong_result
    return result[0], result[1]


def mended_step(env: gym.Env, result: Any) -> tuple[Any, float, bool, bool, Any]:
    """A step's result that is not of the usual types."""
    call = f"{type(env.unwrapped).__name__}.step"
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise _wrong_step(call, f"{len(result)} values" if isinstance(result, tuple | list) else repr(result))
    obs, *scalars, info = result
    for name, value in zip(("reward", "terminated", "truncated"), scalars, strict=True):
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            raise UserError(f"{call} returned {name}={value!r}. Return one {'number' if name == 'reward' else 'bool'}.")
    if not isinstance(info, Mapping):
        raise UserError(f"{call} returned info={info!r}. Return a dict, which may be empty.")
    reward, terminated, truncated = (np.asarray(value).item() for value in scalars)
    return obs, reward, bool(terminated), bool(truncated), info


def explain_step(env: gym.Env, error: Exception) -> None:
    """Raise if this error of a wrapper's is about the form of what the env returned."""
    if _is_a_wrapper_s_unpacking(error):
        raise _wrong_step(f"{type(env.unwrapped).__name__}.step", f"something else ({error})") from None


def _wrong_step(call: str, got: str) -> UserError:
    return UserError(f"{call} must return {_STEP}, and returned {got}. Split an old `done` into those two flags.")


def _is_a_wrapper_s_unpacking(error: Exception) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    module = last.tb_frame.f_globals.get("__name__", "") if last else ""
    return bool(_UNPACKING.search(str(error))) and module.startswith(
        ("gymnasium.core", "gymnasium.wrappers", __package__)
    )


def generator_state(env: gym.Env) -> dict[str, Any]:
    """Gymnasium promises a `Generator`, but DM Control's envs have a `RandomState`."""
    rng: Any = env.unwrapped.np_random
    if isinstance(rng, np.random.Generator):
        return dict(rng.bit_generator.state)
    return dict(rng.get_state(legacy=False)) if isinstance(rng, np.random.RandomState) else {}


def set_generator_state(env: gym.Env, state: Any) -> None:
    rng: Any = env.unwrapped.np_random
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif state:
        rng.set_state(state)
