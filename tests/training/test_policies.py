from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Discrete

import rltrain
from probes import Keep
from random_games import Simultaneous, TurnBased
from rltrain import Observations, UserError

SHORT = ["env=pettingzoo", "runner.num_envs=3", "runner.fragment_length=20", "stop.env_steps=120", "model.hidden=[8]"]
BOARD = [*SHORT, "env.id=classic/tictactoe-v3"]
UNLIKE = [*SHORT, "env.id=mpe2:mpe/simple_speaker_listener-v4"]
REPLAY = ["algorithm.learning_starts=20", "algorithm.replay_ratio=0.05", "algorithm.batch_size=20"]


def weights(run_dir, policy):
    return torch.nn.utils.parameters_to_vector(rltrain.load_policy(run_dir).modules[policy].parameters())


def test_unlike_agents_get_a_policy_each_with_its_own_metrics(train):
    result = train(*UNLIKE, "eval.episodes=2")
    for name in ("episode_return_mean", "kl", "eval_return_mean"):
        assert {f"speaker_0/{name}", f"listener_0/{name}"} <= set(result.metrics)
    policy = rltrain.load_policy(result.run_dir)
    assert policy.act(np.zeros(3), agent="speaker_0") in range(3)
    assert policy.act(np.zeros(11), agent="listener_0") in range(5)
    with pytest.raises(UserError, match="agent='speaker_0'"):
        policy.act(np.zeros(3))
    with pytest.raises(UserError, match="Did you mean 'speaker_0'"):
        policy.act(np.zeros(3), agent="speaker")


def test_each_policy_acts_once_a_step_for_all_its_agents(train):
    class Count(Keep):
        sizes = []

        def on_start(self, run):
            super().on_start(run)
            act = self.module.algorithm.act
            self.module.algorithm.act = lambda obs, noise: self.sizes.append(len(noise)) or act(obs, noise)

    train(*SHORT, env=partial(Simultaneous, 5, False), callbacks=[Count()])
    assert Count.sizes == [15] * 40


@pytest.mark.parametrize("model", ["mlp", "lstm"])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
@pytest.mark.one_in(3)
def test_each_algorithm_plays_only_legal_moves(train, algorithm, model):
    class Legal(rltrain.Callback):
        totals = {}

        def on_episode_end(self, run, episode):
            self.totals[episode.agent] = self.totals.get(episode.agent, 0) + episode.episode_return

    replay = [] if algorithm == "ppo" else [*REPLAY, "buffer=prioritized"]
    assert train(*BOARD, f"algorithm={algorithm}", f"model={model}", *replay, callbacks=[Legal()]).updates > 0
    assert Legal.totals["player_1"] == -Legal.totals["player_2"]  # an illegal move pays -1 and 0


@pytest.mark.slow
def test_policies_can_differ_in_algorithm_or_be_random_frozen_or_loaded(train):
    overrides = f"policies.b.overrides={['algorithm.learning_starts=2', 'model.hidden=[6]']}"
    mapping = ["policies.a.agents=[p0]", "policies.b.agents=[p1]", "policies.b.algorithm=dqn", overrides]
    mapping += ["policies.p2.frozen=true", "policies.rest.agents=['*']", "policies.rest.algorithm=random"]
    keep = Keep()
    first = train(*SHORT, *mapping, "connector=[normalize_obs]", env=partial(TurnBased, 5), callbacks=[keep])
    assert {"a/kl", "b/q_loss", "p2/episode_return_mean", "rest/episode_return_mean"} <= set(first.metrics)
    assert list(keep.run.learners) == ["a", "b"]
    assert keep.run.learners["b"].module.config.model.config.hidden == [6]

    loaded = [f"policies.p1.load={first.run_dir}", f"policies.p0.load={first.run_dir}", "policies.p0.frozen=false"]
    second = train(*SHORT, *loaded, "policies.rest.agents=['*']", env=partial(TurnBased, 5))
    assert torch.equal(weights(second.run_dir, "p1"), weights(first.run_dir, "b"))
    assert 0 < (weights(second.run_dir, "p0") - weights(first.run_dir, "a")).abs().max() < 0.05


@pytest.mark.parametrize("mode", ["state", "joint"])
@pytest.mark.parametrize("kind", [Simultaneous, TurnBased])
@pytest.mark.one_in(2)
def test_only_the_critic_sees_the_central_state(train, kind, mode):
    class Look(Keep):
        def on_iteration_end(self, run):
            self.batch = run.learners["default"].buffer.sample()

    look = Look()
    result = train(*SHORT, f"env.central_critic={mode}", env=partial(kind, 3, False), callbacks=[look])
    obs, real = look.batch["obs"], look.batch["mask"] > 0
    own, central = obs["observation"][real].float(), obs["central_state"][real]
    if mode == "state":
        assert torch.equal(central[:, 0], own[:, 1])
    else:
        assert torch.equal(central.view(-1, 3, 3)[torch.arange(len(own)), own[:, 2].long()], own)
    ppo = look.module.algorithm
    assert (ppo.encoder(Observations(obs)).shape[1], ppo.critic_encoder.width) == (3, 3 + central.shape[1])
    assert rltrain.load_policy(result.run_dir).act(np.zeros(3), agent="p1") in (0, 1)


@pytest.mark.slow
def test_self_play_meets_earlier_snapshots_and_logs_win_rates(train):
    class Watch(Keep):
        history, faced, seats = [], [], set()

        def on_start(self, run):
            super().on_start(run)
            self.on_iteration_end(run)

        def on_episode_end(self, run, episode):
            self.seats.add((episode.env, episode.agent, episode.policy))

        def on_iteration_end(self, run):
            self.history.append(self.module.algorithm.actor.output.bias.tolist())
            past = run._runner.sampler._policies["default_past"].algorithm.actor.output.bias.tolist()
            self.faced.append(self.history.index(past))

    overrides = ["self_play.pool=3", "self_play.every_steps=120", "eval.opponent=random", "eval.episodes=40"]
    metrics = train(*BOARD, *overrides, "stop.env_steps=900", callbacks=[Watch()]).metrics
    assert len(set(Watch.faced)) > 2
    assert all(iteration % 2 == 0 for iteration in Watch.faced)
    assert {seat[:2] for seat in Watch.seats if seat[2] == "default_past"} == {(1, "player_2"), (2, "player_1")}
    assert metrics["eval_win_rate"] - metrics["eval_loss_rate"] == pytest.approx(metrics["eval_return_mean"])
    assert metrics["eval_win_rate"] == pytest.approx(
        (metrics["player_1/eval_win_rate"] + metrics["player_2/eval_win_rate"]) / 2
    )


def test_a_run_can_be_the_fixed_opponent(train):
    first = train(*BOARD)
    metrics = train(
        *BOARD, f"init_from={first.run_dir}", "algorithm.lr=0", f"eval.opponent={first.run_dir}", "eval.episodes=2"
    ).metrics
    assert metrics["player_1/eval_win_rate"] == metrics["player_2/eval_loss_rate"]  # both games are the same game
    assert metrics["eval_return_mean"] == 0


class InfoMasks(TurnBased):
    def __init__(self, masks):
        super().__init__(2, False)
        self.masks = masks

    def last(self):
        return *super().last()[:4], {"action_mask": np.int8(self.masks[self.agent_selection])}

    def step(self, action):
        assert action is None or self.masks[self.agent_selection][action]
        super().step(action)


def test_masks_can_come_in_the_info(train):
    result = train(*SHORT, env=partial(InfoMasks, {"p0": [1, 0], "p1": [0, 1]}))
    assert rltrain.load_policy(result.run_dir).act(np.zeros(3), agent="p0", info={"action_mask": [0, 1]}) == 1
    with pytest.raises(UserError, match="no legal action to agent 'p1'"):
        train(*SHORT, env=partial(InfoMasks, {"p0": [1, 0], "p1": [0, 0]}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*UNLIKE, "policies.talk.agents=[speaker_0]"], "Agent 'listener_0' has no policy"),
        ([*UNLIKE, "policies.all.agents=['*']"], "unlike spaces: 'speaker_0' has .* 'listener_0' has"),
        ([*UNLIKE, "policies.talk.agents=[speeker_0]"], "Did you mean 'speaker_0'"),
        ([*UNLIKE, "policies.talk.agnets=[speaker_0]"], "Did you mean 'policies.talk.agents'"),
        ([*BOARD, "policies.all.agents=['*']", "policies.all.frozen=true"], "No policy of this run learns"),
        ([*BOARD, "self_play.pool=2", "runner.num_envs=2"], "runner.num_envs=3"),
        ([*SHORT, "env.id=classic/tictacto-v3"], "Did you mean 'classic/tictactoe-v3'"),
        ([*BOARD, "env.central_critic=state"], "env.central_critic=joint"),
        (["self_play.pool=2"], "env=pettingzoo"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)


def test_a_factory_and_the_other_api_work_too(train):
    result = train(*SHORT, env=lambda: pettingzoo.make("aec", "classic/tictactoe-v3"))
    assert rltrain.load_policy(result.run_dir).modules["default"].spaces.action == Discrete(9)
    assert train(*SHORT, "env.api=aec", "stop.env_steps=240").metrics["episode_length_mean"] == 25
