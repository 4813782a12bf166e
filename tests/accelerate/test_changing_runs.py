"""Whole runs in which Python state changes half way: compiled, eager and resumed ones must agree."""

import pytest
import torch

import rltrain
from commands.support import weights

pytestmark = pytest.mark.usefixtures("interpreted")

PLUGIN = """
import rltrain
from torch import nn
from rltrain_plugins import REPLAY
from rltrain_plugins.algorithms.dqn import DQN, DQNConfig
from rltrain_plugins.models.feedforward import MLP, MLPConfig

class Normed(MLP):
    def hidden(self, width):
        layers = super().hidden(width)
        layers[0].bias.requires_grad_(False)
        return layers.insert(1, nn.BatchNorm1d(layers.width))

class Changing(DQN):
    seen, flag = 0, False

    def update(self, batch):
        first, norm, optimizer = *list(self.q.layers[1].hidden)[:2], self.step.phases[0].optimizers[0]
        calls = self.step.calls
        {update}
        return super().update(batch)

    def loss(self, batch):
        {loss}
        loss = super().loss(batch)
        return loss._replace(value=-loss.value) if self.flag or self.seen > 10 else loss

@rltrain.hookimpl
def rltrain_register(register):
    register("algorithm", "changing", Changing, DQNConfig, needs=[REPLAY], brings={{"buffer": "uniform"}})
    register("model", "normed", Normed, MLPConfig)
"""
RUN = ["algorithm=changing", "model=normed", "model.hidden=[4]", "algorithm.batch_size=8", "runner.fragment_length=4"]
RUN += ["algorithm.learning_starts=12", "algorithm.lr_schedule=constant", "algorithm.epsilon_steps=50"]
RUN += ["algorithm.noise_hold=1", "runner.num_envs=1"]
CHANGES = {
    "flag": "self.flag = calls >= 10",
    "rate": "if calls >= 10: optimizer.lr = 0.0",
    "freeze": "if calls == 10: first.weight.requires_grad_(False)",
    "unfreeze": "if calls == 10: first.bias.requires_grad_(True)",
    "eval": "if calls == 10: norm.eval()",
    "train again": "self.q.train(calls < 5 or calls >= 10)",
}


@pytest.fixture
def run(tmp_path, train):
    def run(*overrides, update="pass", loss="pass"):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "plugin.py").write_text(PLUGIN.format(update=update, loss=loss))
        return train(f"plugins=[{folder / 'plugin.py'}]", *RUN, "stop.updates=20", *overrides).run_dir

    return run


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_update_takes_effect_and_outlasts_a_resume(run, warnings, change):
    eager = weights(run(update=CHANGES[change]))
    assert not torch.equal(eager, weights(run()))
    resumed = run("compile=true", "stop.updates=14", update=CHANGES[change])
    rltrain.resume(resumed, ["stop.updates=20"])
    assert torch.equal(weights(resumed), eager)
    assert warnings == []


def test_a_batch_norm_in_eval_mode_keeps_its_statistics(run):
    (module,) = rltrain.load_policy(run(update=CHANGES["eval"])).modules.values()
    assert module.algorithm.q.layers[1].hidden[1].num_batches_tracked == 2 * 10  # it chooses the next action too


def test_a_loss_that_counts_its_calls_is_called_once_for_each_update(run, warnings, monkeypatch):
    monkeypatch.setattr("rltrain.training.session.compile_after", lambda config, *_: 1e9 * (config.compile == "false"))
    runs = [weights(run(f"compile={mode}", loss="self.seen += 1")) for mode in ("false", "auto")]
    assert torch.equal(*runs)
    (warning,) = warnings
    assert "changes `seen` as it runs: `self.seen += 1`" in warning


def test_a_resumed_run_knows_which_values_keep_changing(run, warnings, monkeypatch):
    monkeypatch.setattr("rltrain.training.session.compile_after", lambda *_: 0)
    folder = run("compile=auto", update="self.seen = min(calls, 6)")
    rltrain.resume(folder, ["stop.updates=24"])
    assert ["keeps changing" in warning for warning in warnings] == [True, True]
