import json
import statistics
from pathlib import Path
from unittest import mock

import pytest
from omegaconf import OmegaConf

from commands.support import PARTS, TINY_PPO, command, result, train, weights
from rltrain.config import compose
from rltrain.sweeps import search_space
from rltrain.sweeps.folder import SweepFolder

pytest.importorskip("optuna")
pytestmark = pytest.mark.usefixtures("scratch")

SEARCH = ["-m", *TINY_PPO, "stop.env_steps=64", "hydra.sweep.dir=sweep", "hydra/sweeper=optuna"]


def test_each_trial_is_the_mean_of_its_seeds_and_resumes_within_a_trial(capsys):
    assert command(*SEARCH, "seed=0,1,2", "algorithm.lr=interval(1e-4,1e-2)", "hydra.sweeper.n_trials=2") == 0
    returns = [[result(f"sweep/{job}/seed-{seed}")["eval_return_mean"] for seed in range(3)] for job in range(2)]
    best, found = max(returns, key=statistics.mean), OmegaConf.load("sweep/optimization_results.yaml")
    assert len(set(best)) > 1
    assert found.best_value == pytest.approx(statistics.mean(best)) and list(found.best_params) == ["algorithm.lr"]
    output = capsys.readouterr().out
    header, first = (line.split() for line in output[output.index("rank  job") :].splitlines()[:2])
    assert header[2:7] == ["IQM", "eval_return_mean", "seed=0", "seed=1", "seed=2"]
    assert list(map(float, first[2:6])) == pytest.approx([statistics.mean(best), *best], rel=1e-5)

    train("lone", "seed=2", "threads=1", f"algorithm.lr={OmegaConf.load('sweep/1/seed-2/config.yaml').algorithm.lr}")
    finished = result("sweep/1/seed-1")
    Path("sweep/1/seed-2").rename("lost")
    assert command("resume", "sweep") == 0
    assert weights("sweep/1/seed-2").equal(weights("lone")) and result("sweep/1/seed-1") == finished
    assert OmegaConf.load("sweep/optimization_results.yaml") == found


def adapted(*lines, sampler="tpe", params=None):
    config = compose.compose(["hydra/sweeper=optuna", f"hydra/sweeper/sampler={sampler}"])
    config.hydra.overrides.task, config.hydra.sweeper.params = list(lines), params
    return search_space.adapt(config), config.hydra


@pytest.mark.parametrize(
    "text",
    [
        *("range(1,3)", "range(1)", "range(0,5,2)", "range(0,6,2)", "range(9,0,-4)", "shuffle(range(3))"),
        *("range(0,1,0.25)", "range(0.1,0.75,0.1)", "range(0,0.9,0.3)", "range(1.0,0,-0.5)", "range(0,3.5e-5,1e-5)"),
    ],
)
def test_a_range_has_the_values_of_a_plain_sweep(text):
    import optuna
    from hydra_plugins.hydra_optuna_sweeper._impl import create_params_from_overrides

    plain = sorted(compose.values_of(compose.parse(f"x={text}")))
    space, _ = create_params_from_overrides(compose.task_overrides(adapted(f"x={text}")[1]))
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    drawn = sorted({study.ask(space).params["x"] for _ in range(80)})
    assert drawn == pytest.approx(plain) and isinstance(drawn[0], type(plain[0]))


def test_the_grid_sampler_and_a_file_s_params_get_the_same_meanings():
    seeds, hydra = adapted("x=range(0,5,2)", sampler="grid", params={"seed": "range(1,3)", "+y": "range(2)", "z": 1})
    assert seeds == [1, 2]
    assert compose.task_overrides(hydra) == ["x=choice(0,2,4)"]
    assert hydra.sweeper.params == {"+y": "choice(0,1)", "z": "1"}


@pytest.mark.parametrize(
    ("override", "cause"), [("seed=interval(0,9)", "every seed"), ("algorithm.epochs=range(3,3)", "has no values")]
)
def test_what_has_no_meaning_is_refused(override, cause):
    assert cause in command(*SEARCH, override)
    assert not Path("sweep").exists()


def test_a_search_of_the_first_release_keeps_its_space():
    old = [f"env.id={PARTS}:Pays", "env.kwargs.pay=range(1,2)", "seed=0,1", "hydra.sweeper.n_trials=3"]
    with mock.patch.object(search_space, "adapt", return_value=[]):
        assert command(*SEARCH, *old) == 0
    for path in [Path("sweep/sweep.json"), *Path("sweep/.jobs").glob("*.json")]:
        values = json.loads(path.read_text())
        path.write_text(json.dumps({key: values[key] for key in values.keys() - {"seeds", "config_version"}}))
    jobs = SweepFolder(Path("sweep")).jobs()
    assert any("env.kwargs.pay=2" in job.overrides for job in jobs)
    assert command("resume", "sweep") == 0
    assert SweepFolder(Path("sweep")).jobs() == jobs
