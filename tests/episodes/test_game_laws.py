"""The laws of multi-agent episodes, on random games."""

import pickle

import pytest

from episodes.game_model import ACTED, OBSERVED, STYLES, Script
from episodes.support import game_summary, getters, plain
from rltrain import MultiAgentEpisode


def sliced(game, start, stop, lookback):
    return game.slice(slice(start, stop), len_lookback_buffer=lookback)


def test_the_random_games_cover_the_hard_cases():
    games = [Script(STYLES[-1], seed) for seed in range(40)]
    assert any(turns[0]["time"] > 1 for script in games for turns in script.turns.values())
    assert any(time < len(script) for script in games for time, _ in script.finished.values())
    assert any(agent not in script.turns for script in games for _, agent, _ in script.payments)
    assert {script.flags for script in games} == {(False, False), (True, False), (False, True)}


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.one_in(2)
def test_record(scripts, as_arrays):
    for script in scripts:
        game = script.play().to_numpy() if as_arrays else script.play()
        assert game_summary(game) == script.summary()
        for name, get in getters(game).items():
            slots = script.slots(name, 0, len(script) + (name in OBSERVED), seen_at=len(script))
            assert plain([get(time) for time in range(-len(slots), len(slots))]) == slots * 2
            assert plain(get()) == {
                agent: items for agent in script.turns if (items := [slot[agent] for slot in slots if agent in slot])
            }
            assert plain(get(slice(-1, len(slots) + 1), neg_index_as_lookback=True, fill=-1)) == {
                agent: [slot.get(agent, -1) for slot in [{}, *slots, {}]] for agent in script.turns
            }


def test_conservation(scripts):
    for script in scripts:
        game = script.play()
        assert game.get_return(include_hanging_rewards=True) == sum(amount for _, _, amount in script.payments)
        chunks = [sliced(game, start, stop, script.random.randint(0, 3)) for start, stop in script.partition()]
        for measure in (len, MultiAgentEpisode.agent_steps, MultiAgentEpisode.get_return):
            assert sum(map(measure, chunks)) == measure(game)


@pytest.mark.one_in(2)
def test_split(scripts):
    for script in scripts:
        game, whole = script.play(), script.summary()
        for k in range(len(game) + 1):
            joined = game[:k]
            joined.concat_episode(sliced(game, k, None, k % 3))
            assert game_summary(joined) == whole
            start, stop, lookback = script.stretch()
            assert game_summary(sliced(joined, start, stop, lookback)) == script.summary(start, stop, lookback)


@pytest.mark.one_in(2)
def test_prefix(scripts):
    for script in scripts:
        game, growing = script.play(), script.play(0)
        for k in range(len(game) + 1):
            assert game_summary(game[:k]) == game_summary(script.play_on(growing, k)) == script.summary(0, k)


def test_lookback(scripts):
    for script in scripts:
        start, stop, lookback = script.stretch()
        chunk = sliced(script.play(), start, stop, lookback)
        first = script.window_start(start, lookback)
        before = {"indices": slice(-99, 0), "neg_index_as_lookback": True}
        for name in OBSERVED + ACTED:
            get = getters(chunk)[name]
            assert get(**before, return_list=True) == script.slots(name, first, start, seen_at=stop)
            for agent in chunk.agent_ids:
                earlier = script.turns_by(agent, stop)[: script.steps_closed_by(agent, start)]
                held = get(**before, env_steps=False).get(agent, [])
                assert held == [turn[name] for turn in earlier if turn["time"] >= first]
                if not any(script.flags_by(agent, start)):
                    assert len(held) >= min(lookback, len(earlier))


def test_empty(scripts):
    for script in scripts:
        game = script.play()
        k, end = script.random.randint(0, len(game)), len(game)
        for chunk, time in ((game[k:k], k), (game[k:0], k), (game[end + 1 : end + 5], end)):
            assert (len(chunk), chunk.agent_steps(), chunk.get_return()) == (0, 0, 0)
            assert chunk.get_observations(0) == game.get_observations(time)
            assert game_summary(chunk) == script.summary(time, time)


def test_nesting(scripts):
    for script in scripts:
        game = script.play()
        a, inner_start, inner_stop, b = sorted(script.random.choices(range(len(game) + 1), k=4))
        for lookback in (0, 2):
            nested = sliced(game, a, b, lookback)[inner_start - a : inner_stop - a]
            direct = sliced(game, inner_start, inner_stop, lookback)
            assert game_summary(nested) == game_summary(direct) == script.summary(inner_start, inner_stop, lookback)


def test_cut(scripts):
    for script in scripts:
        lookback = script.random.randint(0, 3)
        chunks = []
        for start, stop in script.partition():
            if chunks and chunks[-1].is_done:
                break
            chunks.append(script.play_on(chunks[-1].cut(lookback) if chunks else script.play(0), stop))
            assert game_summary(chunks[-1]) == script.summary(start, stop, lookback)
        joined, *later = chunks
        for chunk in later:
            joined.concat_episode(chunk)
        assert game_summary(joined) == script.summary()


def test_state(scripts):
    for script in scripts:
        start, stop, lookback = script.stretch()
        original = sliced(script.play(), start, stop, lookback)
        restored = MultiAgentEpisode.from_state(pickle.loads(pickle.dumps(original.get_state())))
        assert game_summary(restored) == game_summary(original)
        assert restored.get_rewards(slice(-99, None)) == original.get_rewards(slice(-99, None))
        for game in (original, restored):
            assert game_summary(script.play_on(game)) == script.summary(start, None, lookback)


def test_independence(scripts):
    for script in scripts:
        start, stop, _ = script.stretch()
        parent = script.play(stop)
        head, tail, state = parent[:start], parent[start:], parent.get_state()
        joined = parent[:start]
        joined.concat_episode(tail)
        derived = [parent[:start], parent[start:], MultiAgentEpisode.from_state(state), joined]
        for game in derived if parent.is_done else [*derived, parent.cut(1)]:
            script.play_on(game)
        for episode in parent.agent_episodes.values():
            if not episode.is_done:
                episode.add_env_step(-1, -1, -1.0, extra_model_outputs={"logp": -1.0})
        assert game_summary(parent) == script.summary(0, stop)

        assert game_summary(script.play_on(parent)) == script.summary()
        assert game_summary(MultiAgentEpisode.from_state(state)) == script.summary(0, stop)
        assert game_summary(head) == script.summary(0, start)
        assert game_summary(tail) == script.summary(start, stop)
