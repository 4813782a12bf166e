"""Memory, files, saved state and refused input."""

import copy
import dataclasses
import subprocess
import sys

import numpy as np
import psutil
import pytest

from built_ins.buffers.replay_cases import Chunk, assert_same, by_index, counting, episode, pack
from rltrain import Episodes, UserError, View
from rltrain.support import states
from rltrain_plugins.buffers import MixinBuffer, PrioritizedBuffer, ReservoirBuffer, UniformBuffer

KINDS = [UniformBuffer, PrioritizedBuffer, ReservoirBuffer, MixinBuffer]
STACK = {"obs": View("obs", "-3:0")}


def many(chunks, steps, *, width=1, first_id=0, t=0, lookback=0):
    """Open chunks of equal length, whose observations are `width` bytes."""
    rows = chunks * (lookback + steps + 1)
    return Episodes(
        columns={"obs": np.ones((rows, width), np.uint8), "actions": np.arange(rows), "rewards": np.ones(rows)},
        offsets=np.arange(chunks + 1) * (lookback + steps + 1),
        lookback=np.full(chunks, lookback),
        ids=first_id + np.arange(chunks),
        t_started=np.full(chunks, t),
        terminated=np.zeros(chunks, bool),
        truncated=np.zeros(chunks, bool),
    )


def slots_used(buffer):
    return len(buffer.state_dict()["ring"]["links"])


def resident_bytes():
    return psutil.Process().memory_info().rss


def test_memory_follows_what_is_stored_and_holds_each_observation_once():
    PrioritizedBuffer(capacity=1, batch_size=1).add(episode(1))  # loads the kernels
    fragments = [many(8, 25, width=2000, t=t, lookback=min(t, 3)) for t in (0, 25)]
    before = resident_bytes()
    buffer = PrioritizedBuffer(capacity=100_000, batch_size=1, views=STACK)
    buffer.add(fragments[0])
    assert resident_bytes() - before < 8e6
    for t in range(25, 20_000, 25):
        buffer.add(dataclasses.replace(fragments[1], t_started=np.full(8, t)))
    assert resident_bytes() - before < 100_000 * (1.05 * (2000 + 8 + 4) + 48)


@pytest.mark.parametrize(("lookback", "rows_per_step"), [(0, 2), (3, 5), (9, 5)])
def test_episodes_that_are_never_continued_leave_with_their_steps(lookback, rows_per_step):
    buffer = UniformBuffer(capacity=50, batch_size=4, views=STACK)
    for i in range(300):
        buffer.add(many(10, 1, first_id=10 * i, t=lookback, lookback=lookback))
    assert slots_used(buffer) <= 52 * rows_per_step
    assert len(buffer.state_dict()["ring"]["open"]) < 150


def test_the_reservoir_frees_the_rows_of_steps_that_it_drops():
    buffer = ReservoirBuffer(capacity=100, batch_size=4, n_step=3, views=STACK)
    for t in range(0, 50_000, 500):
        buffer.add(many(4, 500, t=t))
    assert slots_used(buffer) < 4096 + 100 * 8 + 50


def test_one_add_may_exceed_the_capacity_many_times():
    buffer = UniformBuffer(capacity=3, batch_size=3, replacement=False, views=STACK)
    buffer.add(episode(100_000))
    assert by_index(buffer.sample(), "obs")[99_997] == [99_995, 99_996, 99_997, 99_998]
    assert slots_used(buffer) < 10


@pytest.mark.parametrize("width", [0, 1, 3, 4, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 1000])
def test_observations_of_any_width_come_back_whole_even_from_strided_read_only_arrays(width):
    obs = np.random.default_rng(width).integers(256, size=(width, 6), dtype=np.uint8).T
    episodes = episode(5)
    episodes.columns["obs"] = obs
    for column in episodes.columns.values():
        column.flags.writeable = False
    buffer = UniformBuffer(capacity=5, batch_size=32)
    buffer.add(episodes)
    batch = buffer.sample()
    assert_same(batch["obs"], obs[batch["index"]])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_disk_storage_maps_a_file_until_the_buffer_is_closed(tmp_path):
    def mapped():
        return any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())

    buffer = UniformBuffer(capacity=10, batch_size=4, storage="disk", directory=tmp_path / "new")
    buffer.add(episode(5))
    batch = buffer.sample()
    assert mapped()
    buffer.close()
    assert not mapped() and not list((tmp_path / "new").iterdir())
    assert batch["obs"].tolist() == (batch["index"] + 1).tolist()
    for use in (buffer.sample, lambda: buffer.add(episode(1))):
        with pytest.raises(UserError, match="closed"):
            use()


def test_a_capacity_that_cannot_fit_is_refused_with_its_size():
    huge = many(1, 1, width=1_000_000)
    columns = {name: column[:0] for name, column in huge.columns.items()}
    with pytest.raises(UserError, match=r"1,000,040.0 GB of memory.*buffer.storage=disk"):
        UniformBuffer(capacity=10**9, batch_size=1, columns=columns)
    with pytest.raises(UserError, match=r"GB of disk.*buffer.directory"):
        UniformBuffer(capacity=10**9, batch_size=1, columns=columns, storage="disk")
    with pytest.raises(UserError, match=r"buffer.storage=disk"):
        UniformBuffer(capacity=10**9, batch_size=1).add(huge)


@pytest.mark.parametrize("steps", [0, 300, 700])
@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in KINDS), (UniformBuffer, {"replacement": False})]
)
def test_a_restored_buffer_goes_on_as_the_original_does(kind, settings, steps, tmp_path):
    columns = counting(2000)
    columns["obs"] = {1: (columns["obs"], -columns["obs"])}
    original, restored = (kind(capacity=500, batch_size=64, n_step=3, seed=seed, **settings) for seed in (1, 2))

    def play(buffer, start, stop):
        buffer.add(pack(Chunk(columns, start, stop, "episode", "agent")))
        batch = buffer.sample()
        buffer.update_priorities(index=batch["index"], priority=batch["rewards"])
        return batch

    if steps:
        play(original, 0, steps)
    states.save(tmp_path / "state.zip", original.state_dict(), version=1)
    restored.load_state_dict(states.load(tmp_path / "state.zip", version=1))
    assert len(restored) == min(steps, 500)
    for t in range(steps, steps + 400, 20):
        assert_same(play(restored, t, t + 20), play(original, t, t + 20))
    assert_same(restored.state_dict(), original.state_dict())


def test_a_row_changes_only_with_its_stamp():
    buffer, columns = UniformBuffer(capacity=8, batch_size=1), counting(20)
    buffer.add(pack(Chunk(columns, 0, 10)))
    earlier = copy.deepcopy(buffer.checkpoint_state()["rows"])
    buffer.add(pack(Chunk(columns, 10, 13)))
    later = buffer.checkpoint_state()["rows"]
    assert sorted(later.stamps[later.stamps >= 0]) == list(range(4, 13))
    old = np.flatnonzero((later.stamps >= 0) & (later.stamps < earlier.clock))
    assert len(old) == 6
    np.testing.assert_array_equal(later.data[old], earlier.data[old])


@pytest.mark.parametrize(
    "other",
    [
        lambda: UniformBuffer(capacity=6, batch_size=1),
        lambda: UniformBuffer(capacity=5, batch_size=1, views=STACK),
        lambda: UniformBuffer(capacity=5, batch_size=1, views={}),
        lambda: PrioritizedBuffer(capacity=5, batch_size=1),
    ],
)
def test_the_state_of_another_sort_of_buffer_is_refused(other):
    saved, buffer = UniformBuffer(capacity=5, batch_size=1), other()
    saved.add(episode(4))
    buffer.add(episode(2))
    with pytest.raises(UserError, match=r"(?i)load"):
        buffer.load_state_dict(saved.state_dict())
    assert len(buffer) == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e.columns.update(obs=np.zeros((3, 2), np.float32)), r"'obs' has shape \(3, 2\)"),
        (lambda e: e.columns.update(obs=e.columns["obs"][:2]), r"'obs' has shape \(2,\)"),
        (lambda e: e.columns.update(obs={"a": e.columns["obs"]}), r"'obs' is a dict of \['a'\]"),
        (lambda e: e.columns.update(actions=np.zeros(3)), "'actions' has dtype float64"),
        (lambda e: e.columns.update(logp=np.zeros(3)), "'logp'"),
        (lambda e: e.columns.pop("actions"), "'actions'"),
        (lambda e: e.lookback.fill(3), "lookback"),
    ],
)
def test_other_columns_are_refused_and_change_nothing(kind, change, message):
    buffer = kind(capacity=3, batch_size=2)
    buffer.add(pack(Chunk(counting(9), 0, 4)))
    before, misfit = buffer.state_dict(), pack(Chunk(counting(9), 4, 6))
    change(misfit)
    with pytest.raises(UserError, match=message):
        buffer.add(misfit)
    assert_same(buffer.state_dict(), before)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ({"a": View("ob")}, "Did you mean 'obs'"),
        ({"a": View("infos")}, "infos.<key>"),
        ({"rewards": View("obs")}, "two"),
    ],
)
def test_a_view_that_cannot_be_served_is_refused(views, message):
    buffer, episodes = UniformBuffer(capacity=3, batch_size=2, views=views), episode(2)
    episodes.columns["infos"] = np.full(3, {}, object)
    with pytest.raises(UserError, match=message):
        buffer.add(episodes)
    assert len(buffer) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_buffer_cannot_be_sampled(kind):
    buffer = kind(batch_size=2)
    buffer.add(episode(0))
    with pytest.raises(UserError, match="empty"):
        buffer.sample()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((UniformBuffer, name, 0) for name in ("capacity", "batch_size", "n_step", "seq_len")),
        (UniformBuffer, "capacity", 1e6),
        (UniformBuffer, "gamma", 1.5),
        (UniformBuffer, "burn_in", 2),
        (UniformBuffer, "storage", "tape"),
        (PrioritizedBuffer, "alpha", -1),
        (PrioritizedBuffer, "beta", 2),
        (PrioritizedBuffer, "eps", 0),
        (MixinBuffer, "replay_ratio", 1.1),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(kind, name, value):
    with pytest.raises(UserError, match=name):
        kind(**{"batch_size": 2, name: value})


def test_the_reservoir_refuses_sequences_and_names_the_buffers_that_have_them():
    with pytest.raises(UserError, match="buffer=uniform"):
        ReservoirBuffer(batch_size=2, seq_len=4)


def test_importing_the_package_does_not_load_numba():
    code = "import sys, rltrain_plugins.buffers; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
