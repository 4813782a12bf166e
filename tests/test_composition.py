"""Every pair of options meets in some run, which trains, saves and loads, or is refused for a true reason."""

import itertools
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import rltrain
from probes import Noise
from rltrain import UserError
from rltrain.config.registry import Registry
from rltrain.persistence.saved_run import SavedRun
from rltrain.serving.recording import record

VECTOR = Box(-1, 1, (3,))
OBSERVATIONS = {
    "vector": VECTOR,
    "discrete": Discrete(4, start=1),
    "image": Box(0, 255, (8, 8, 3), np.uint8),
    "nested": Dict({"x": VECTOR, "rest": Tuple([MultiDiscrete([2, 3]), MultiBinary(2)])}),
}
ACTIONS = {"discrete": Discrete(3, start=-1), "box": Box(0, 4, (2,)), "mixed": Dict({"a": Discrete(2), "b": VECTOR})}
OFFLINE = ("cql", "iql", "bc")
AXES = {
    "algorithm": ["ppo", "dqn", "sac", *OFFLINE],
    "buffer": ["rollout", "uniform", "prioritized", "reservoir", "mixin"],
    "connector": ["[]", "[normalize_obs]", "[frame_stack]", "[prev_action_reward]", "[normalize_reward,clip_reward]"],
    "runner": ["local", "subprocess", "offline"],
    "model": ["mlp", "cnn", "lstm", "gru", "gtrxl"],
    "observation": list(OBSERVATIONS),
    "action": list(ACTIONS),
}
CONFLICTS = {
    "needs epochs|needs replay": lambda c: (c["algorithm"] == "ppo") != (c["buffer"] == "rollout"),
    "needs an env": lambda c: c["runner"] == "offline" and (c["algorithm"] == "ppo" or c["buffer"] == "mixin"),
    "needs sequences": lambda c: c["buffer"] == "reservoir" and c["model"] not in ("mlp", "cnn"),
    "takes Discrete": lambda c: c["algorithm"] == "dqn" and c["action"] != "discrete",
    "takes bounded Box": lambda c: c["algorithm"] in ("sac", "cql", "iql") and c["action"] == "mixed",
    "needs an image": lambda c: c["model"] == "cnn" and c["observation"] != "image",
    "needs a Box": lambda c: c["connector"] == "[normalize_obs]" and c["observation"] == "discrete",
}


def conflicts(case):
    return [message for message, applies in CONFLICTS.items() if applies(case)]


def pairwise_cases():
    """Working cases first, so that a pair is left to a refusal only if no run with it can work."""
    cases = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]
    random.Random(0).shuffle(cases)
    covered, chosen = set(), []
    working, refused = ([case for case in cases if len(conflicts(case)) == count] for count in (0, 1))
    for pool in (working, refused):
        pairs = [set(itertools.combinations(case.items(), 2)) for case in pool]
        while gain := max(gains := [len(own - covered) for own in pairs]):
            covered |= pairs[gains.index(gain)]
            chosen.append(pool[gains.index(gain)])
    return chosen


@pytest.mark.parametrize("case", pairwise_cases(), ids=lambda case: "-".join(case.values()))
@pytest.mark.one_in(20)
def test_it_works_or_is_refused_for_its_reason(train, tmp_path, case):
    observation, action = OBSERVATIONS[case["observation"]], ACTIONS[case["action"]]
    env = partial(Noise, observation, action)
    overrides = [f"{kind}={case[kind]}" for kind in ("algorithm", "buffer", "connector", "runner", "model")]
    overrides += ["model.hidden=[8]", "algorithm.batch_size=20", "stop.updates=2", "eval.episodes=1"]
    overrides += [] if case["algorithm"] == "ppo" else ["algorithm.learning_starts=0", "algorithm.replay_ratio=0.1"]
    overrides += [] if case["model"] == "mlp" else ["model.channels=[4]", "model.image_features=8"]
    if case["runner"] == "offline":
        player = SavedRun(train("stop.updates=1", "model=mlp", "runner.num_envs=1", env=env).run_dir)
        player.env_source = lambda: player.config.env.build(env)
        overrides.append(
            f"dataset.path={record(player, 12, 'random', folder=tmp_path / 'play-v0', dataset_id=None)[0]}"
        )
    else:
        overrides += ["runner.num_envs=2", "runner.fragment_length=20"]
        overrides += ["runner.workers=1"] if case["runner"] == "subprocess" else []

    if conflicts(case):
        with pytest.raises(UserError, match=conflicts(case)[0]):
            train(*overrides, env=env)
        return
    result = train(*overrides, env=env)
    assert result.updates >= 2
    assert np.isfinite(result.eval_return_mean)
    policy = rltrain.load_policy(result.run_dir)
    assert all(action.contains(policy.act(observation.sample(), reward=0.0)) for _ in range(3))


def support_table():
    built_in = [plugin for plugin in Registry().options() if plugin.package == "rltrain"]
    options = {
        kind: [plugin for plugin in built_in if plugin.kind == kind]
        for kind in ("algorithm", "buffer", "runner", "model")
    }
    lines = ["| Algorithm | Actions | Buffers | Runners | Models |", "|---|---|---|---|---|"]
    for algorithm in (plugin for plugin in options.pop("algorithm") if plugin.needs):
        mixes = [(algorithm, *rest) for rest in itertools.product(*options.values())]
        working = [mix for mix in mixes if {n for p in mix for n in p.needs} <= {g for p in mix for g in p.gives}]
        cells = [", ".join(p.name for p in plugins if any(p in mix for mix in working)) for plugins in options.values()]
        lines.append(f"| {algorithm.name} | {', '.join(algorithm.actions or ['all'])} | {' | '.join(cells)} |")
    return "\n".join(lines)


def test_the_manuals_support_table_is_what_the_plugins_declare():
    assert support_table() in (Path(__file__).parents[1] / "docs/configuration.md").read_text(), support_table()
