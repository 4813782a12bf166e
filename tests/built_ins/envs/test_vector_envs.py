"""Vector envs as people bring them."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rltrain
from built_ins.envs import vector_probes as envs
from commands.support import command, weights
from probes import Keep, module_for, sampler_for
from rltrain import Accelerator, UserError
from rltrain.protocols import EnvRequest
from rltrain.spaces import CENTRAL
from rltrain.trees import as_arrays

SMALL = ["runner.fragment_length=8", "model.hidden=[8]", "stop.env_steps=64", "algorithm.batch_size=16"]
KEEPING = {
    "next step": envs.NextStep,
    "next step, tensors": partial(envs.NextStep, device="cpu"),
    "same step": envs.SameStep,
    "same step, tensors": partial(envs.SameStep, device="cpu"),
    "disabled": envs.Disabled,
    "disabled, tensors": partial(envs.Disabled, device="cpu"),
    **{f"loop, {mode}": partial(envs.looped, mode=mode) for mode in ("NextStep", "SameStep", "Disabled")},
    "Isaac Lab": envs.Isaac,
    "ManiSkill": partial(envs.ManiSkill, device="cpu"),
    "bare ManiSkill": partial(envs.BareManiSkill, device="cpu"),
    "emulated PufferLib": partial(envs.Puffer, emulated=True),
}
LOSING = {
    "lossy": envs.Lossy,
    "lossy, tensors": partial(envs.Lossy, device="cpu"),
    "old Isaac Lab": partial(envs.Isaac, old=True),
    "Brax": envs.Brax,
    "Playground": partial(envs.Playground, device="cpu"),
    "PufferLib": envs.Puffer,
}
FIRST_FOUR = [
    ([0, 1, 2], "terminated"),
    ([10, 11, 12, 13], "truncated"),
    ([100, 101, 102, 103], "terminated"),
    ([110, 111, 112, 113], "truncated"),
]


def sampled(env, *overrides, ticks=12, accelerator=None, **settings):
    """The episodes that ended: what the actor saw, and how it ended. Step `t` must have paid `t`."""
    module, source = module_for(env, "model.hidden=[4]", *overrides, accelerator=accelerator)
    sampler = sampler_for(module, source, **{"num_envs": 2} | settings)
    sample = sampler.sample(ticks)
    (episodes,) = sample.episodes.values()
    assert sample.env_steps == episodes.steps
    episodes.columns |= as_arrays({name: column for name, column in episodes.columns.items() if name != "rewards"})
    found = []
    for episode in (episode for episode in episodes if episode.is_done):
        obs = episode.get_observations()
        obs = next(obs[key] for key in ("policy", "state", "observation") if key in obs) if type(obs) is dict else obs
        assert episode.get_rewards().tolist() == list(range(1, len(episode) + 1))
        assert episode.is_terminated != episode.is_truncated
        found.append((obs[:, 0].tolist(), "terminated" if episode.is_terminated else "truncated"))
    if hasattr(sampler.envs, "draw"):
        assert sampler.envs.draw(3).shape == (3, 2, 0)
    return found, sampler


def first_four(found):
    return [episode for episode in found if episode[0][0] % 100 < 20]


def with_lost_finals(episodes):
    return [([*obs[:-1], obs[-2]], end) for obs, end in episodes]


@pytest.mark.parametrize("name", KEEPING)
def test_each_convention_gives_the_true_episodes(name, warnings):
    assert first_four(sampled(KEEPING[name])[0]) == FIRST_FOUR
    assert warnings == []


@pytest.mark.parametrize("name", LOSING)
def test_a_lost_final_observation_gives_way_to_the_one_before(name, warnings):
    assert first_four(sampled(LOSING[name])[0]) == with_lost_finals(FIRST_FOUR)
    assert ["bootstrapped from the observation before" in text for text in warnings] == [True]


class Steady(envs.Counters, gym.vector.VectorEnv):
    """Pays 1 and ends. With discount 0.5, env 0 is worth 1 since it terminates, and env 1, which is cut, 2."""

    def __init__(self, mode, device=None):
        super().__init__(2, device)
        self.metadata, self.resting = {"autoreset_mode": mode}, False

    def observe(self):
        return self.out(np.float32([[0], [1]]))

    def step(self, actions):
        playing = not self.resting
        self.resting = playing and self.metadata["autoreset_mode"] == "NextStep"
        results = np.ones(2) * playing, np.array([playing, False]), np.array([False, playing])
        return self.observe(), *map(self.out, results), {}


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    "case", [("NextStep", None), ("SameStep", None), ("SameStep", "cpu"), ("Disabled", None)], ids=str
)
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(train, case):
    keep, quick = Keep(), ["algorithm.lr=0.02", "runner.fragment_length=16", "algorithm.epochs=4", "model.hidden=[8]"]
    overrides = [*quick, "algorithm.gamma=0.5", "normalize=false", "stop.updates=160", "algorithm.batch_size=32"]
    train(*overrides, env=Steady(*case), callbacks=[keep])
    (fresh,) = (
        sampler_for(keep.module, keep.run.config.env.build(Steady(*case)), num_envs=2).sample(1).episodes.values()
    )
    values = keep.module.algorithm.values_of(fresh)[fresh.step_rows]
    assert values.tolist() == pytest.approx([1, 2], abs=0.1)


@pytest.mark.parametrize("env", [envs.SameStep, envs.Lossy, envs.Isaac])
def test_a_simulator_on_the_policys_gpu_steps_on_tensors(stand_in, env):
    found, sampler = sampled(partial(env, 2, device="cuda"), accelerator=Accelerator("cuda", compile=False))
    assert first_four(found) == (with_lost_finals(FIRST_FOUR) if env is envs.Lossy else FIRST_FOUR)
    assert sampler.envs.advance(torch.zeros(2, *env.single_action_space.shape, device="cuda"), None).rewards.is_cuda


def test_a_step_on_tensors_does_not_wait_for_the_device(stand_in):
    class Pure(envs.SameStep):
        def step(self, actions):
            return actions[:, None].float(), actions.double(), actions == 0, actions == 1, {}

        def action_masks(self):
            return torch.ones(2, 2, device="cuda")

    batch = module_for(partial(Pure, 2, device="cuda"))[1].make(EnvRequest(num_envs=2, device="cuda"))
    batch.reset(0)
    actions = torch.arange(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph(), torch.cuda.Stream()):  # which forbids it
        step = batch.advance(actions, None)
    assert step.final_obs["observation"].tolist() == [[0], [100]]
    assert (step.rewards.dtype, step.obs["action_mask"].dtype) == (torch.float32, torch.int8)


def test_a_simulator_on_another_device_than_the_policys_goes_through_the_host(stand_in):
    found, sampler = sampled(partial(envs.SameStep, device="cuda"))
    assert first_four(found) == FIRST_FOUR and not hasattr(sampler.envs, "advance")


def test_the_policy_follows_a_simulator_to_its_gpu(train, stand_in):
    keep = Keep()
    result = train(*SMALL, "device=auto", "eval.episodes=2", env=envs.Isaac(4, "cuda"), callbacks=[keep])
    assert (keep.run.config.device, result.eval_return_mean) == ("cuda:0", 4.5)


@pytest.mark.parametrize("name", ["next step", "same step", "disabled", "same step, tensors"])
def test_a_horizon_cuts_episodes_and_each_begins_at_a_true_reset(name):
    found, _ = sampled(KEEPING[name], horizon=2, ticks=9)
    assert found == [([0, 1, 2], "terminated")] * 3 + [([100, 101, 102], "truncated")] * 3


def test_a_time_limit_can_be_added():
    found, _ = sampled(envs.SameStep, "env.kwargs.max_episode_steps=1", ticks=4)
    assert found == [([0, 1], "truncated")] * 2 + [([100, 101], "truncated")] * 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("mask", ["info", "method"])
def test_masks_hold_in_the_envs_that_are_played_and_in_the_others(mode, mask):
    assert first_four(sampled(lambda: envs.looped(4, mode, mask))[0]) == FIRST_FOUR


@pytest.mark.parametrize("env", [partial(envs.SameStep, device="cpu"), partial(envs.looped, mode="SameStep")])
def test_infos_reach_the_metrics(env):
    module, source = module_for(env)
    sampler = sampler_for(module, source, num_envs=2, info_metrics={"t": "sum", "log": {"level": "last"}})
    finished = sampler.sample(3).finished["default"]
    assert finished["t"].tolist() == [3, 6]
    assert env.func is envs.looped or finished["log.level"].tolist() == [7, 7]


@pytest.mark.slow
def test_the_actor_does_not_see_the_critics_group(train):
    import onnxruntime

    keep = Keep()
    run = train(*SMALL, env=envs.Isaac(4), callbacks=[keep])
    assert keep.module.spaces.observation == Dict({"policy": envs.NUMBER, CENTRAL: Dict(critic=envs.NUMBER)})
    assert rltrain.load_policy(run.run_dir).act({"policy": [1.0]}).shape == (2,)
    assert command("export", run.run_dir) == 0
    inputs = onnxruntime.InferenceSession(run.run_dir / "policy.onnx").get_inputs()
    assert [entry.name.rpartition(".")[2] for entry in inputs] == ["policy"]


def counted(made, most=np.inf):
    def make(num_envs):
        if len(made) == most:
            raise RuntimeError("A simulation is running.")
        made.append(envs.SameStep(num_envs))
        return made[-1]

    return make


def test_training_and_evaluation_each_get_one_simulator(train):
    made = []
    result = train(*SMALL, "runner.num_envs=4", "eval.episodes=2", env=counted(made))
    assert [(env.num_envs, env.closed) for env in made] == [(4, True), (2, True)]
    assert result.eval_return_mean == (3 + 6) / 2


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", ["instance", "Isaac Lab", "second fails", "setting"])
def test_the_only_simulator_is_evaluated_once_training_is_over(train, rows, warnings, kind, monkeypatch):
    monkeypatch.setattr(envs.Isaac, "made", 0)
    made, settings = [], [*SMALL, "runner.num_envs=4", "metrics.every_steps=32"]
    env = {"instance": envs.SameStep(4), "Isaac Lab": envs.Isaac, "second fails": counted(made, 1)}.get(kind)
    only = [f"env.only_one={env is None}", "eval.episodes=8", "eval.every_steps=32"]
    result = train(*settings, *only, env=env or counted(made))
    assert len(made) + envs.Isaac.made == (kind != "instance")
    assert "evaluated only at the end" in warnings[-1]
    assert [row.get("eval_return_mean") for row in rows(result.run_dir)] == [None, (3 + 6 + 6 + 6) / 4]
    alone = train(*settings, env=envs.SameStep)
    assert result.metrics["episode_return_mean"] == alone.metrics["episode_return_mean"]
    assert [env.closed for env in made or [env]] == [kind in ("second fails", "setting")]


def test_the_run_takes_the_envs_own_count_and_every_command_works_with_it(train, tmp_path, capsys):
    keep, named = Keep(), f"env.id={envs.__file__}:five"
    run = train(*SMALL, named, "eval.episodes=10", callbacks=[keep])
    assert (keep.run.config.value("runner.num_envs"), run.env_steps) == (5, 80)
    assert run.eval_return_mean == pytest.approx((3 * 3 + 2 * 6 + 5 * 6) / 10)
    assert command("record", run.run_dir, "--episodes", "2", "--output", tmp_path / "data") == 0
    capsys.readouterr()
    assert command("eval", run.run_dir, "--episodes", "2", "--json") == 0
    assert json.loads(capsys.readouterr().out)["eval_return_mean"] == 4.5
    assert command("check", named, "--steps", "80", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["seeding"], report["resume"]) == ("repeats", "exact")


def test_a_video_shows_the_first_env(train):
    import imageio.v2

    run = train(*SMALL, f"env.id={envs.__file__}:SameStep", "env.kwargs.device=cpu")
    assert command("eval", run.run_dir, "--episodes", "1", "--video") == 0
    assert len(imageio.v2.mimread(run.run_dir / "video.mp4")) == 2


def test_an_id_with_only_a_vector_entry_point(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Batch-v0", vector_entry_point=envs.Disabled, kwargs={"device": "cpu"})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert first_four(sampled(None, "env.id=Batch-v0")[0]) == FIRST_FOUR


def test_vector_wrappers_apply_to_an_env_that_subclasses_nothing():
    wrappers = "env.wrappers=[{id: ClipReward, kwargs: {max_reward: 1.5}}]"
    sampler = sampler_for(*module_for(envs.Undeclared, "env.autoreset=same_step", wrappers), num_envs=2)
    assert sampler.sample(3).finished["default"]["return"].tolist() == [2.5, 4]


def cartpoles(num_envs, **kwargs):
    return gym.make_vec("CartPole-v1", num_envs, **kwargs)


class OnTensors(envs.Lossy):
    def __init__(self, num_envs):
        super().__init__(num_envs, "cpu")
        self.unreadable = torch.zeros(1)

    def state_dict(self):
        return {"counters": torch.tensor(np.stack([self.t, self.episode]))}

    def load_state_dict(self, state):
        self.t, self.episode = np.array(state["counters"].tolist())


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("env", "more"),
    [
        (cartpoles, ["env.only_one=true", "eval.episodes=2"]),
        (partial(cartpoles, vectorization_mode="sync"), ["runner.horizon=11"]),
        (OnTensors, []),
    ],
    ids=["shared", "a loop with a horizon", "tensors"],
)
def test_a_resumed_run_equals_an_unbroken_one(train, warnings, env, more):
    settings = [*SMALL[:2], "algorithm.batch_size=16", "algorithm.lr_schedule=constant", "runner.num_envs=3", *more]
    whole, half = (train(*settings, f"stop.env_steps={steps}", env=env) for steps in (200, 70))
    rltrain.resume(half.run_dir, ["stop.env_steps=200"], env=env)
    torch.testing.assert_close(weights(half.run_dir), weights(whole.run_dir), rtol=0, atol=0)
    assert not any("start again" in text for text in warnings)


def test_a_librarys_simulator_resumes_with_new_episodes(train, warnings):
    run = train(*SMALL, "runner.num_envs=4", env=envs.Isaac)
    assert rltrain.resume(run.run_dir, ["stop.env_steps=96"], env=envs.Isaac).env_steps == 96
    assert "its open episodes start again" in warnings[0]


@pytest.mark.slow
def test_each_worker_makes_its_share(train):
    workers = ["runner=subprocess", "runner.workers=1", "runner.num_envs=2", "eval.episodes=2"]
    result = train(*SMALL, *workers, f"env.id={envs.__file__}:SameStep")
    assert (result.env_steps, result.eval_return_mean) == (64, 4.5)


def returning(change, base=envs.SameStep, **attributes):
    return type("Odd", (base,), {"step": lambda self, actions: change(*base.step(self, actions)), **attributes})


def normalized():
    return gym.vector.SyncVectorEnv([lambda: gym.wrappers.NormalizeReward(envs.One(0))] * 2)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (envs.Undeclared, [], "Pass env.autoreset=same_step if"),
        (envs.Undeclared, ["env.autoreset=next_step"], "gave a final observation"),
        (envs.Undeclared, ["env.autoreset=soon"], "same_step"),
        (Steady("SameStep"), ["env.autoreset=next_step"], "in the step after another"),
        (envs.five, ["runner.num_envs=4"], "5 envs of its own, but runner.num_envs=4"),
        (partial(envs.SameStep, num_envs=5), ["runner.num_envs=4"], "5 envs of its own"),
        (lambda num_envs: envs.five(), [], "was given num_envs=16, and has 5"),
        (lambda num_envs: envs.One(0), [], "must return a vector env"),
        (envs.five, ["runner=subprocess"], "Workers cannot divide the 5 envs"),
        (envs.five(), ["env.kwargs.a=1"], "made already"),
        (envs.five(), ["eval.episodes=1", "eval.env_kwargs.a=1"], "eval.env_kwargs cannot change"),
        (envs.five(), ["eval.episodes=1", "callback=[record_video]"], "needs a second"),
        (envs.SameStep, ["env.kwargs.devise=cpu"], "Did you mean 'device'"),
        (None, ["env.autoreset=same_step"], "for vector envs"),
        (cartpoles, ["env.wrappers=[NormalizeObservation]"], "keeps statistics"),
        (cartpoles, ["env.wrappers=[DictInfoToList]"], "Leave it as one dict"),
        (normalized, [], "keeps statistics"),
        (envs.SameStep, ["env.wrappers=[NormalizeObservation]"], "allow its autoreset mode"),
        (returning(lambda *all: all[:4]), [], r"must return \(observations, rewards, terminated, truncated, info\)"),
        (returning(lambda o, *rest: (o[:1], *rest)), [], r"shape \(1, 1\) in place of \(16, 1\)"),
        (returning(lambda o, r, *rest: (o, r[:, None], *rest)), [], r"rewards of the shape \(16, 1\)"),
        (returning(lambda o, r, a, b, i: (o, r, a, False, i)), [], r"truncated of the shape \(\)"),
        (returning(lambda *all: all, single_action_space=None), [], "must set self.single_action_space"),
        (
            returning(lambda o, *rest: (o + 0.5, *rest), single_observation_space=Box(0, 9999, (1,), int)),
            ["env.kwargs.device=cpu"],
            "1.5, which does not fit",
        ),
        (returning(lambda *all: all, action_masks=lambda self: [1, 1]), [], "Give a row for each env"),
        (returning(lambda *all: all, single_observation_space=Dict(a=Discrete(2))), [], "does not fit"),
    ],
)
def test_bad_input_is_named(train, env, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*SMALL, *overrides, env=env)
