"""`env=atari`: ale-py's own vector env, which emulates and preprocesses in C++ threads."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain import UserError, setting
from rltrain.errors import require, unknown
from rltrain.protocols import Agent, BatchedEnv, EnvRequest
from rltrain.spaces import Spaces
from rltrain_plugins.envs import factories
from rltrain_plugins.envs.coercion import signature
from rltrain_plugins.envs.native import NativeEnv

_WHOLE_GAMES = "Episodes are whole games, so that returns are true scores."
_FIXED = {
    "stack_num": (1, "Frames are stored singly. Set connector.frame_stack.frames."),
    "reward_clipping": (False, "Returns are true scores. The clip_reward connector clips what is learned from."),
    "episodic_life": (False, _WHOLE_GAMES),
    "life_loss_info": (False, _WHOLE_GAMES),
    "batch_size": (0, "All envs step together."),
    "autoreset_mode": (gym.vector.AutoresetMode.NEXT_STEP, "rltrain handles resets itself."),
}
_FROM_ID = ("game", "repeat_action_probability", "full_action_space")


@dataclass(kw_only=True)
class AtariConfig:
    id: str = setting("pong", "A game, such as ms_pacman; or an id such as ALE/Pong-v5, which has sticky actions")
    kwargs: dict[str, Any] = setting({}, "Arguments of ale_py's AtariVectorEnv, such as frameskip or num_threads")


class AtariSource:
    def __init__(self, config: AtariConfig, maker: Callable[..., Any] | None) -> None:
        if maker is not None:
            raise UserError("env=atari makes its own envs. Name the game with env.id, or leave out env=atari.")
        self._vector_class = require("ale_py.vector_env", extra="atari").AtariVectorEnv
        self.name, self._kwargs = config.id, _game(config.id) | config.kwargs
        arguments = self._arguments(EnvRequest(num_envs=1))
        self.time_limit: int | None = arguments["max_num_frames_per_episode"] // arguments["frameskip"]
        self._spaces = _SingleFrames(self._vector_class(**arguments)).spaces

    def agents(self) -> Mapping[Agent, Spaces]:
        return {None: self._spaces}

    def make(self, request: EnvRequest) -> BatchedEnv:
        env = _SingleFrames(self._vector_class(**self._arguments(request)))
        if not self._spaces.fits(env.spaces):
            raise UserError(f"eval.env_kwargs gives {self.name} {env.spaces}, but the policy is for {self._spaces}.")
        return _AtariEnv(env, infos=request.infos)

    def _arguments(self, request: EnvRequest) -> dict[str, Any]:
        given = {name: value for name, value in (self._kwargs | dict(request.kwargs)).items() if name != "render_mode"}
        factories.check_kwargs(self._vector_class, given, "env")
        for name, (value, reason) in _FIXED.items():
            if given.setdefault(name, value) != value:
                raise UserError(f"env=atari does not take {name}={given[name]}. {reason}")
        bound = signature(self._vector_class).bind(**given | {"num_envs": request.num_envs})
        bound.apply_defaults()
        arguments = bound.arguments
        if not isinstance(arguments["frameskip"], int) or arguments["frameskip"] < 1:
            raise UserError(f"env.kwargs.frameskip={arguments['frameskip']} must be a whole number, 1 or more.")
        if request.horizon:
            frames = min(arguments["max_num_frames_per_episode"], request.horizon * arguments["frameskip"])
            arguments["max_num_frames_per_episode"] = frames
        return arguments


def _game(name: str) -> dict[str, Any]:
    """What a game's name or Gymnasium id says of the emulator. An id's frame skip is left to the preprocessing."""
    spec = gym.registry.get(name.removeprefix("ale_py:"))
    if spec is not None and "game" in spec.kwargs:
        return {key: spec.kwargs[key] for key in _FROM_ID if key in spec.kwargs}
    games = {spec.kwargs["game"] for spec in gym.registry.values() if spec.namespace == "ALE"}
    game = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if game not in games:
        raise unknown("Atari game", name, games)
    return {"game": game}


class _SingleFrames(gym.vector.VectorObservationWrapper):
    """Drops the axis of a stack of one."""

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__(env)
        self.single_observation_space = gym.spaces.Box(0, 255, (env.single_observation_space.shape or ())[1:], np.uint8)
        self.spaces = Spaces(self.single_observation_space, env.single_action_space)

    def observations(self, observations: np.ndarray) -> np.ndarray:
        return observations[:, 0]


class _AtariEnv(NativeEnv):
    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """The vector env cannot render, so a video shows the frames that the policy sees."""
        if method == "render":
            return [np.broadcast_to(np.atleast_3d(frame), (*frame.shape[:2], 3)).copy() for frame in self._obs]
        return super().call(method, *args, **kwargs)

    def close(self) -> None:
        """ale-py's own `close` keeps the emulators and their threads, and then reports them as leaked at exit."""
        super().close()
        vars(self.env.unwrapped).pop("ale", None)
