from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import rltrain
from probes import Noise, constant_outputs, module_for
from rltrain import Episodes, SingleAgentEpisode, UserError
from rltrain_plugins.algorithms.qmix import Mixer
from rltrain_plugins.buffers import TeamBuffer

pytest.importorskip("pettingzoo")
TWO_STEP = ["algorithm=qmix", "env=pettingzoo", "env.id=rltrain_plugins.envs.two_step:TwoStep"]


def test_the_mixer_by_hand_and_that_it_is_monotonic():
    mixer = Mixer(agents=2, state=3, width=1)
    torch.nn.init.zeros_(mixer.hyper[2].weight)
    mixer.hyper[2].bias.data = torch.tensor([-2.0, 4, 1, -3, 5])
    assert mixer(torch.tensor([[1.0, 2]]), torch.ones(1, 3)).item() == 3 * ((2 * 1 + 4 * 2) / 2 + 1) + 5
    torch.manual_seed(0)
    values = torch.randn(200, 4, requires_grad=True)
    Mixer(agents=4, state=3, width=8)(values, 5 * torch.randn(200, 3)).sum().backward()
    assert (values.grad >= 0).all()


def test_the_vdn_loss_by_hand_with_agents_that_end_and_have_left():
    settings = ["algorithm.mixer=vdn", "algorithm.team_size=3", "algorithm.dueling=false", "model.hidden=[4]"]
    module, _ = module_for(partial(Noise, Box(0, 1, (1,)), Discrete(2)), "algorithm=qmix", *settings)
    constant_outputs(module.algorithm.team.q.layers[1], [3.0, 6])
    constant_outputs(module.algorithm.target.network.q.layers[1], [30.0, 12])
    # The first plays on, the second terminates, the third has left, and the last row is left over.
    columns = {"actions": [0, 1, 1, 1], "rewards": [2.0, 4, 99, 99], "discounts": [0.5, 0, 0.9, 0.9]}
    columns |= {"mask": [1.0, 1, 0, 0], "weights": [0.5] * 4, "obs": [[1.0]] * 4, "next_obs": [[1.0]] * 4}
    batch = {name: torch.tensor(values) for name, values in columns.items()}
    error = (3 + 6) / 3 - ((2 + 4) / 3 + 0.5 * 12 / 3)
    assert module.measure(batch)["q_loss"] == pytest.approx(0.5 * error**2)
    assert module.algorithm.update(batch).tolist() == pytest.approx([1, 1, 1, 0])


@pytest.mark.parametrize(
    ("overrides", "best"),
    [([], 8), (["algorithm.mixer=vdn"], 7), (["model=gru", "model.width=8", "model.max_seq_len=2"], 8)],
)
@pytest.mark.one_in(3)
def test_qmix_finds_the_8_of_the_two_step_game_and_vdn_the_7(train, overrides, best):
    quick = ["model.hidden=[16]", "algorithm.lr=0.01", "algorithm.learning_starts=200", "stop.env_steps=3200"]
    random_play = ["algorithm.epsilon_final=1", "buffer.n_step=1"]
    assert train(*TWO_STEP, *quick, *random_play, *overrides, "eval.episodes=2").eval_return_mean == best


def life(game, agent, steps):
    episode = SingleAgentEpisode(game)
    episode.agent_id = agent
    episode.add_env_reset(np.array([game, agent, 0]))
    for t in range(1, steps + 1):
        episode.add_env_step(np.array([game, agent, t]), action=0, reward=1.0, terminated=t == steps)
    return episode


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(1, 6), min_size=3, max_size=3), min_size=1, max_size=6),
    st.sampled_from([None, 3]),
    st.sampled_from([12, 1000]),
)
def test_a_team_is_the_agents_that_play_at_one_moment(lives, seq_len, capacity):
    buffer = TeamBuffer(batch_size=32, agents=[2, 0, 1], seq_len=seq_len, capacity=capacity)
    for game, lengths in enumerate(lives):
        for start in (0, 3):
            chunks = [
                life(game, agent, steps)[start : start + 3] for agent, steps in enumerate(lengths) if steps > start
            ]
            buffer.add(Episodes.from_episodes(chunks))
    batch = buffer.sample()
    obs, mask = batch["obs"].view(10, 3, -1, 3).numpy(), batch["mask"].view(10, 3, -1).numpy()
    for team, playing in zip(obs, mask, strict=True):
        game, _, start = team[playing[:, 0].argmax(), 0]
        for seat, step in np.ndindex(playing.shape):
            agent = [2, 0, 1][seat]
            assert playing[seat, step] == (start + step < lives[game][agent])
            assert not playing[seat, step] or team[seat, step].tolist() == [game, agent, start + step]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=classic/tictactoe-v3"], "take turns"),
        (["buffer=uniform"], "needs the steps of whole teams.*buffer=team"),
        (["share_policies=false"], r"algorithm\.team_size=1"),
        (["algorithm.batch_size=1"], r"algorithm\.batch_size=2"),
    ],
)
def test_what_is_no_team_is_refused(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*TWO_STEP, *overrides, "stop.env_steps=200")


def test_a_team_among_others_counts_its_own_agents(train):
    teams = ["policies.hunters.agents=[adversary_*]", "policies.hunters.algorithm=qmix", "policies.prey.agents=['*']"]
    small = ["policies.hunters.overrides=['algorithm.learning_starts=0']", "policies.prey.algorithm=random"]
    result = train(
        "env=pettingzoo", "env.id=mpe2:mpe/simple_tag-v4", *teams, *small, "runner.num_envs=1", "stop.updates=1"
    )
    assert rltrain.load_policy(result.run_dir).modules["hunters"].algorithm.team.size == 3
