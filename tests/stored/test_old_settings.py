"""The changelog's overrides give the defaults of the first release."""

import re
from pathlib import Path

import pytest

from stored.make import QUIET, RUNS, outcome

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


def overrides_for(name):
    cell = re.search(rf"^\| `{name}` \| (.*) \|$", CHANGELOG, re.M)[1]
    general, _, own = cell.replace("`", "").partition(", and algorithm. ")
    return [*general.split(), *(f"algorithm.{item}" for item in own.split())]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("ppo", "connector.normalize_obs.eps=1e-8 connector.normalize_reward.eps=1e-8"),
        ("dqn", "buffer.beta_schedule=constant stop.env_steps=60"),
        ("sac", "model.norm_gains=true stop.env_steps=60"),
        *((name, "") for name in ("cql", "iql", "bc")),
    ],
)
@pytest.mark.parametrize("unpacked", [Path(__file__).with_name("v1.tar.xz")], indirect=True)
@pytest.mark.one_in(3)
def test_they_give_the_weights_of_that_release(stored, train, name, more):
    old = ["normalize=false", "model.layer_norm=false", "env.seed_bits=32", *overrides_for(name)]
    result = train(*old, *f"{QUIET} {RUNS[name]} {more}".split())
    assert outcome(result.run_dir)["weights"] == pytest.approx(stored[name]["resumed"]["weights"], rel=2e-3, abs=1e-4)
