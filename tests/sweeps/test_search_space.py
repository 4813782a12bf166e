import random

import pytest
from omegaconf import OmegaConf

from rltrain import UserError
from rltrain.config import compose
from rltrain.sweeps.pbt import perturbed
from rltrain.sweeps.search_space import SearchSpace


def space_of(*lines, params=None, **options):
    config = OmegaConf.create({"hydra": {"sweeper": {"params": params}, "overrides": {"task": list(lines)}}})
    return SearchSpace.of(config, **options)


def drawn(text, count=400):
    space, rng = space_of(f"x={text}"), random.Random(0)
    return [space.draw(rng)["x"] for _ in range(count)]


@pytest.mark.parametrize(
    "text",
    [
        *("range(1,3)", "range(1)", "range(0,5,2)", "range(0,6,2)", "range(9,0,-4)", "shuffle(range(3))"),
        *("range(0,1,0.25)", "range(0.1,0.75,0.1)", "range(0,0.9,0.3)", "range(1.0,0,-0.5)", "range(0,3.5e-5,1e-5)"),
    ],
)
def test_a_range_has_the_values_of_a_plain_sweep(text):
    optuna = pytest.importorskip("optuna")
    from rltrain.sweeps.optuna_search import distribution

    plain = sorted(compose.values_of(compose.parse(f"x={text}")))
    space = {"x": distribution(space_of(f"x={text}").dimensions["x"])}
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for values in (sorted({study.ask(space).params["x"] for _ in range(60)}), sorted(set(drawn(text)))):
        assert values == pytest.approx(plain) and isinstance(values[0], type(plain[0]))


def test_intervals_are_drawn_evenly_on_their_own_scale():
    for text, middle in (("interval(1,9)", 5), ("tag(log,interval(1e-4,1))", 1e-2)):
        assert sum(value < middle for value in drawn(text)) == pytest.approx(200, abs=30)
    assert set(drawn("int(interval(2,4))")) == set(drawn("tag(log,int(interval(2,4)))")) == {2, 3, 4}


def test_a_file_s_params_mean_the_same_and_every_choice_survives_being_written_out():
    params = {"seed": "range(1,3)", "+y": "range(2)", "z": 1, "x": "interval(0,1)"}
    space = space_of(r"x=[1,2],'a b',c\,d,null,true,0.5", "~w", params=params)
    assert space.seeds == [1, 2] and list(space.dimensions) == ["+y", "x"]
    assert list(space.fixed.values()) == ["z=1", "~w"]
    lines = [space.lines({"x": value})[0] for value in space.dimensions["x"].values]
    assert [compose.parse(line).value() for line in lines] == [[1, 2], "a b", "c,d", None, True, 0.5]
    assert [space.settings([line, "z=1", "~w"])["x"] for line in lines] == space.dimensions["x"].values


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("seed=interval(0,9)", "every seed"),
        ("x=range(3,3)", "has no values"),
        ("x=tag(log,interval(0,1))", "above 0"),
        ("x=interval(2,1)", "lower one first"),
    ],
)
def test_what_has_no_meaning_is_refused(override, cause):
    with pytest.raises(UserError, match=cause):
        space_of(override)


def test_a_changed_setting_stays_near_and_within_its_bounds():
    rng = random.Random(0)

    def after(value, text, bounds):
        dimension = space_of(f"x={text}").dimensions["x"]
        return [perturbed(value, dimension, bounds, 2, rng) for _ in range(200)]

    rates = after(1e-3, "interval(9e-4,1e-3)", {"at least": 0})
    assert 5e-4 <= min(rates) < 6e-4 and 1.8e-3 < max(rates) <= 2e-3
    assert not [rate for rate in rates if 7.1e-4 < rate < 1.4e-3]
    discounts = after(0.99, "interval(0.9,1)", {"at least": 0, "at most": 1})
    assert 0.98 < min(discounts) < 0.982 and 0.994 < max(discounts) < 0.995  # odds of 49.5 and of 198
    assert set(after(2, "int(interval(2,3))", {"at least": 2, "below": 4})) == {2, 3}
    assert set(after(64, "256,16,64,1024", {})) == {16, 256} and set(after(0, "range(0,9,3)", {})) == {0, 3}
