import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rltrain
from commands.support import command, train, weights
from rltrain import UserError
from rltrain.config.schema import Settings
from rltrain_plugins.callbacks.stop_on_plateau import StopOnPlateau, StopOnPlateauConfig

pytestmark = pytest.mark.usefixtures("scratch")

ENVS = Path(__file__).with_name("callback_envs.py")
DRAWN = f"env.id={ENVS}:Drawn"
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


class InterruptAt(rltrain.Callback):
    dispensable = True

    def on_iteration_end(self, run):
        if run.steps == self.config:
            signal.raise_signal(signal.SIGINT)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_they_change_no_weight_and_resume_to_the_same_files():
    imageio = pytest.importorskip("imageio.v2")
    plain = [DRAWN, "stop.env_steps=128", "eval.every_steps=64"]
    watched = [*plain, "callback=[stop_on_plateau,keep_policy,record_video]", "callback.keep_policy.every_steps=50"]
    train("plain", *plain)
    train("whole", *watched)
    with pytest.raises(KeyboardInterrupt):
        train("resumed", *watched, callbacks=[InterruptAt(64)])
    rltrain.resume("resumed")
    for run in ("whole", "resumed"):
        assert weights(run).equal(weights("plain"))
        assert names(f"{run}/policies") == ["step-0000000064.zip", "step-0000000128.zip"]
        assert names(f"{run}/videos") == ["step-0000000064.mp4", "step-0000000128.mp4"]
    with imageio.get_reader("resumed/videos/step-0000000064.mp4") as video:
        assert [round(frame.mean() / 50) for frame in video] == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_kept_policy_is_that_of_its_step_and_the_commands_take_it():
    train(
        "long",
        "stop.env_steps=96",
        "algorithm.lr=1e-3",
        "callback=[keep_policy]",
        "callback.keep_policy.every_steps=32",
    )
    kept = "long/policies/step-0000000096.zip"
    assert weights(kept).equal(weights("long"))
    assert not weights("long/policies/step-0000000064.zip").equal(weights("long"))
    assert command("eval", kept, "--episodes", 1) == 0
    pytest.importorskip("onnxruntime")
    assert command("export", kept) == 0
    assert len(list(Path("long").rglob("step-0000000096.onnx"))) == 1


def test_a_file_of_the_user_s_is_not_written_over():
    mine = Path("run/policies/step-0000000032.zip")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(UserError, match="did not write it"):
        train("run", "callback=[keep_policy]", "callback.keep_policy.every_steps=32")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("compiled", ["compile=false", "compile=true"])
@pytest.mark.one_in(2)
def test_the_live_policy_follows_training_and_leaves_it_alone(compiled, interpreted):
    def actions(policy):
        policy.reset()
        return np.array([policy.act(obs) for obs in OBSERVATIONS])

    class Acts(rltrain.Callback):
        def on_start(self, run):
            self.policy, self.seen = run.policy(), []

        def on_iteration_end(self, run):
            self.seen.append(actions(self.policy))
            actions(run.policy(explore=True))

    settings, acts = ["env.id=Pendulum-v1", "connector=[frame_stack]", "eval.episodes=0", compiled], Acts()
    train("acted", *settings, callbacks=[acts])
    train("plain", *settings)
    assert weights("acted").equal(weights("plain"))
    assert np.array_equal(acts.seen[-1], actions(rltrain.load_policy("acted")))
    assert not np.array_equal(acts.seen[0], acts.seen[-1])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [([f"env.id={ENVS}:Blind"], "draws no picture"), ([DRAWN, "eval.episodes=0"], "no evaluations")],
)
def test_a_video_that_cannot_be_made_is_refused_before_the_folder_is_a_run(overrides, cause):
    pytest.importorskip("imageio_ffmpeg")
    with pytest.raises(UserError, match=rf"record_video.*{cause}"):
        train("run", "callback=[record_video]", *overrides)
    assert train("run").env_steps == 64


def test_a_video_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(UserError, match=r"record_video.*\[video\]"):
        train("run", "callback=[record_video]")


def test_a_plateau_needs_a_return():
    steps = {"observations": np.zeros((9, 2), np.float32), "actions": np.arange(9) % 2, "rewards": np.ones(9)}
    np.savez("steps.npz", **steps, terminals=np.arange(9) % 3 == 2)
    with pytest.raises(UserError, match=r"stop_on_plateau.*offline"):
        rltrain.train(["algorithm=bc", "dataset.path=steps.npz", "callback=[stop_on_plateau]", "compile=false"])


def test_a_flat_run_stops_at_the_same_step_after_a_resume():
    flat = [DRAWN, "stop.env_steps=5000", "callback=[stop_on_plateau]", "callback.stop_on_plateau.patience=128"]
    whole = train("whole", *flat)
    assert whole.stop_reason == "plateau" and whole.env_steps < 5000
    with pytest.raises(KeyboardInterrupt):
        train("resumed", *flat, callbacks=[InterruptAt(whole.env_steps - 64)])
    assert rltrain.resume("resumed").env_steps == whole.env_steps
    assert rltrain.resume("whole", ["stop.env_steps=6000"]).env_steps >= whole.env_steps + 128


def stopping_step(scores, every=5000):
    """Where the defaults stop a run with these evaluation returns."""
    config, callback = Settings(), StopOnPlateau(StopOnPlateauConfig())
    config.eval.every_steps = every
    run = SimpleNamespace(config=config, evaluates=True, online=True, stop_reason=None)
    run.stop = lambda reason: setattr(run, "stop_reason", reason)
    callback.on_setup(run)
    for number, score in enumerate(scores, start=1):
        run.steps = number * every
        callback.on_evaluation_end(run, {"eval_return_mean": float(score)})
        if run.stop_reason:
            return run.steps
    return None


def test_the_defaults_stop_a_levelled_run_in_any_units():
    scores = np.minimum(np.arange(200) / 20, 1) + np.random.default_rng(0).normal(0, 0.05, 200)
    steps = {stopping_step(scores * scale + shift) for scale, shift in [(1, 0), (1e-6, 0), (1e4, -1e6)]}
    assert len(steps) == 1 and 200_000 <= steps.pop() <= 500_000


def test_the_defaults_spare_a_noisy_run_that_is_learning_and_a_reward_not_yet_found():
    noise = np.random.default_rng(0).normal(0, 0.1, (100, 100))
    assert sum(stopping_step(np.linspace(0, 1, 100) + row) is not None for row in noise) <= 2
    assert stopping_step(np.full(100, -200)) is None
