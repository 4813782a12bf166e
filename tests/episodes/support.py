"""Example episodes, and episodes as plain values that can be compared."""

from functools import partial

import numpy as np

from rltrain import SingleAgentEpisode


def plain(value):
    """Arrays and tuples as lists, NumPy scalars as numbers, sets as sorted lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(value)
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def getters(episode):
    """The five getters by name; the extra model output is `logp`."""
    return {
        "obs": episode.get_observations,
        "infos": episode.get_infos,
        "actions": episode.get_actions,
        "rewards": episode.get_rewards,
        "logp": partial(episode.get_extra_model_outputs, "logp"),
    }


def chunk_summary(episode):
    """All that a single-agent episode shows outside its lookback."""
    facts = {
        "t": (episode.t_started, episode.t, len(episode)),
        "flags": (episode.is_terminated, episode.is_truncated),
        "return": episode.get_return(),
    }
    return plain(facts | {name: get() for name, get in getters(episode).items()})


def game_summary(game):
    """All that a multi-agent episode shows outside its lookback."""
    return plain(
        {
            "env_t": (game.env_t_started, game.env_t, len(game)),
            "agents": game.agent_ids,
            "stepped": game.get_agents_that_stepped(),
            "to_act": game.get_agents_to_act(),
            "terminateds": game.get_terminateds(),
            "truncateds": game.get_truncateds(),
            "agent_steps": game.agent_steps(),
            "returns": (game.get_return(), game.get_return(include_hanging_rewards=True)),
            "chunks": {agent: chunk_summary(chunk) for agent, chunk in game.agent_episodes.items()},
            "env_time": {name: get(return_list=True) for name, get in getters(game).items()},
            "agent_time": {name: get(slice(None), env_steps=False) for name, get in getters(game).items()},
        }
    )


def counting_episode(steps, *, id_="e", **last_step):
    """Observation t is t, action t is 10 + t, and reward t is t + 0.5."""
    episode = SingleAgentEpisode(id_)
    episode.add_env_reset(0, {"t": 0})
    for t in range(steps):
        add_counting_step(episode, **(last_step if t == steps - 1 else {}))
    return episode


def add_counting_step(episode, **flags):
    t = episode.t
    episode.add_env_step(t + 1, 10 + t, t + 0.5, {"t": t + 1}, extra_model_outputs={"logp": -t}, **flags)
