"""The worked cases of episode_cases.json, in the folder that RLTRAIN_TEST_DATA names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from episodes.support import plain
from rltrain import MultiAgentEpisode, SingleAgentEpisode

if not os.environ.get("RLTRAIN_TEST_DATA"):
    pytest.skip("RLTRAIN_TEST_DATA is not set", allow_module_level=True)

CASES = json.loads((Path(os.environ["RLTRAIN_TEST_DATA"]) / "episode_cases.json").read_text())["cases"]
CLASSES = {"single": SingleAgentEpisode, "multi": MultiAgentEpisode}
ERRORS = {"IndexError": IndexError, "ValueError": ValueError}


def decoded(value):
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$slice" in value:
        return slice(*value["$slice"])
    if "$array" in value:
        return np.array(value["$array"], np.float32)
    return {key: decoded(item) for key, item in value.items()}


def approximately(expected):
    if isinstance(expected, dict):
        return {key: approximately(item) for key, item in expected.items()}
    if isinstance(expected, list):
        return [approximately(item) for item in expected]
    return pytest.approx(expected, abs=1e-6) if isinstance(expected, float) else expected


def perform(call, cls, named):
    kwargs = decoded(call.get("kwargs", {}))
    if call["op"] == "new":
        return cls(**kwargs)
    target = named[call["on"]]
    if "agent" in call:
        target = target.agent_episodes[call["agent"]]
    match call["op"]:
        case "len":
            return len(target)
        case "attr":
            return getattr(target, call["name"])
        case "getitem":
            return target[slice(*call["range"])]
        case "slice":
            return target.slice(slice(*call["range"]), **kwargs)
        case "concat_episode":
            return target.concat_episode(named[call["other"]])
        case "state_round_trip":
            return cls.from_state(target.get_state())
        case method:
            return getattr(target, method)(**kwargs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_worked_case(case):
    cls, named = CLASSES[case["kind"]], {}
    for call in case["ops"]:
        named[call.get("as")] = perform(call, cls, named)
    for query in case["queries"]:
        if "raises" in query:
            with pytest.raises(ERRORS[query["raises"]]):
                perform(query, cls, named)
        else:
            assert plain(perform(query, cls, named)) == approximately(query["expect"]), query
