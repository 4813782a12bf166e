"""Every replay buffer against a plain list of steps, over random settings and random interleaved adds."""

from dataclasses import dataclass

import numpy as np
import pytest

from built_ins.buffers.replay_cases import Chunk, all_contiguous, assert_same, pack
from rltrain import View
from rltrain.trees import tree_map
from rltrain_plugins.buffers import MixinBuffer, PrioritizedBuffer, ReservoirBuffer, UniformBuffer, reservoir

GAMMA = 0.9
VIEWS = {
    "obs": View("obs"),
    "stack": View("obs", "-3:0"),
    "present": View("present", "-2:1"),
    "previous_action": View("actions", -1),
    "own_rewards": View("rewards", [-2, 0, 2]),
    "later": View("obs", 2),
    "lives": View("infos.lives", [0]),
}
START_VIEWS = {"state": View("state.q", -1), "memory": View("state.q", "-4:-1"), "first": View("obs", 1)}


@dataclass
class Game:
    """An episode that is known in advance, and how much of it the buffer has been given."""

    columns: dict
    length: int
    id: object
    agent: object
    final: str
    t: int = 0
    end: str = ""
    newest_step: int = -1

    def so_far(self):
        return pack(Chunk(self.columns, 0, self.t))


def new_game(random, id, agent):
    rows = int(random.choice([1, 2, 5, 30])) + 1
    columns = {
        "obs": {
            "image": random.integers(1, 255, (rows, 3, 1), np.uint8),
            "parts": (random.random(rows), random.random((rows, 2)) > 0.3),
        },
        "actions": random.integers(1, 99, (rows, 2)),
        "rewards": random.random(rows),
        "shaped_rewards": random.random(rows).astype(np.float32),
        "logp": random.random(rows).astype(np.float16),
        "state.q": random.random((rows, 2)).astype(np.float32),
        "infos.lives": random.integers(1, 5, rows, np.int16),
        "infos": np.full(rows, {}, object),
    }
    return Game(columns, rows - 1, id, agent, str(random.choice(["terminated", "truncated", ""])))


def n_step_return(game, t, n_step):
    m = min(n_step, game.t - t)
    reward = sum(GAMMA**i * float(game.columns["shaped_rewards"][t + i]) for i in range(m))
    return reward, 0.0 if game.end == "terminated" and t + m == game.t else GAMMA**m, m


def expected_step(game, t, buffer):
    known, (reward, discount, m) = game.so_far(), n_step_return(game, t, buffer.n_step)

    def at(view, position):
        return tree_map(lambda leaf: leaf[0], known.view(view, np.array([position])))

    row = {name: at(View(name), t) for name in ("actions", "logp")}
    for name, view in buffer.spec.views.items():
        row[name], row[f"next_{name}"] = at(view, t), at(view, t + m)
    return row, reward, discount


def expected_sequence(game, t, buffer):
    spec, known = buffer.spec, game.so_far()
    window = np.arange(t - spec.burn_in, t + spec.seq_len + buffer.n_step)
    rows = np.where((window >= 0) & (window <= game.t), window, -1)
    steps = np.arange(t, t + spec.seq_len)
    returns = [n_step_return(game, step, buffer.n_step) if step < game.t else (0, 0, 0) for step in steps]
    rewards, discounts, taken = map(np.array, zip(*returns, strict=True))
    row = {name: known.view(View(name), np.where(steps < game.t, steps, -1)) for name in ("actions", "logp")}
    row |= {name: known.view(view, rows) for name, view in spec.views.items()}
    row |= {name: tree_map(lambda x: x[0], known.view(view, rows[:1])) for name, view in spec.start_views.items()}
    row["mask"], row["seq_lens"] = (steps < game.t).astype(np.float32), (steps < game.t).sum()
    row["started"], row["next_position"] = window >= 0, spec.burn_in + np.arange(spec.seq_len) + taken
    return row, rewards, discounts


def check_batch(batch, steps, buffer):
    assert all_contiguous(batch)
    batch = tree_map(lambda tensor: tensor.numpy(), batch)
    for i, index in enumerate(batch["index"]):
        actual = tree_map(lambda leaf, i=i: leaf[i], batch)
        row, rewards, discounts = (expected_sequence if buffer.spec.seq_len else expected_step)(*steps[index], buffer)
        for name, values in {"rewards": rewards, "discounts": discounts, "weights": 1}.items():
            np.testing.assert_allclose(actual.pop(name), np.float32(values), rtol=1e-6, strict=True)
        assert_same(actual, row | {"index": index})


def random_settings(random, kind):
    def some(views):
        return {name: view for name, view in views.items() if random.random() < 0.4}

    settings = {"capacity": int(random.choice([1, 3, 8, 25])), "n_step": int(random.choice([1, 2, 4]))}
    settings |= {"batch_size": 4, "gamma": GAMMA, "views": some(VIEWS), "storage": random.choice(["memory", "disk"])}
    if kind is not ReservoirBuffer and random.random() < 0.5:
        settings |= {"seq_len": int(random.integers(1, 6)), "burn_in": int(random.integers(4))}
        settings["start_views"] = some(START_VIEWS)
    return settings | ({"replacement": False} if kind is UniformBuffer else {})


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", [UniformBuffer, PrioritizedBuffer, ReservoirBuffer, MixinBuffer])
@pytest.mark.one_in(14)
def test_batches_equal_views_of_the_whole_episode(kind, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(reservoir, "_LEAST_RECENT", 25)
    random = np.random.default_rng([seed, len(kind.__name__)])
    settings = random_settings(random, kind) | {"directory": tmp_path, "seed": seed}
    buffer = kind(**settings)
    remembered = 25 if kind is ReservoirBuffer else buffer.capacity
    games, steps, started = {}, [], 0

    for _ in range(25):
        chunks = []
        for env in random.choice(4, random.integers(1, 5), p=[0.5, 0.3, 0.15, 0.05]):
            game = games.get(env)
            linked = game is not None and game.newest_step >= max(0, len(steps) - remembered)
            # A reservoir's older steps stop at the break in an episode that it has forgotten, so end those.
            if game is None or game.t == game.length or (kind is ReservoirBuffer and not linked):
                # With agents, two games at a time share an id.
                names = (f"game{started // 2}", f"agent{started % 2}") if seed % 2 else (started, None)
                game, linked, started = new_game(random, *names), False, started + 1
                games[env] = game
            start, game.t = game.t, min(game.length, game.t + int(random.choice([0, 1, 1, 1, 3, 12])))
            steps += [(game, t) for t in range(start, game.t)]
            game.newest_step = len(steps) - 1 if game.t > start else game.newest_step
            game.end = game.final if game.t == game.length else ""
            lookback = 0 if linked and random.random() < 0.5 else min(start, 9)
            chunks.append(Chunk(game.columns, start, game.t, game.id, game.agent, lookback, game.end))
        buffer.add(pack(*chunks))
        if random.random() < 0.1:
            state, buffer = buffer.state_dict(), kind(**settings)
            buffer.load_state_dict(state)

        assert len(buffer) == min(len(steps), buffer.capacity)
        if not steps:
            continue
        batch = buffer.sample()
        check_batch(batch, steps, buffer)
        assert kind is ReservoirBuffer or all(batch["index"] >= len(steps) - len(buffer))

    visited = []
    for batch in buffer:
        check_batch(batch, steps, buffer)
        visited += batch["index"].tolist()
    assert kind is not UniformBuffer or sorted(visited) == list(range(len(steps) - len(buffer), len(steps)))
