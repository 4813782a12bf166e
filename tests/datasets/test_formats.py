import csv
import io
import json
import re
import tracemalloc

import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from datasets.logs import cells, flat, packed, stories, stories_of, write
from rltrain import UserError, read_dataset
from rltrain.config.dataset import DatasetConfig
from rltrain.datasets import Dataset
from rltrain.spaces import Spaces
from rltrain_plugins.datasets import plain_csv

TOLD = stories(np.random.default_rng(1), 5)
ROW_9 = {".npz": "row 9 ", ".h5": "row 9 ", ".parquet": "row 9 ", ".csv": "row 11:", ".json": "line 2, row 2 "}


def sheet(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def with_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


SHEETS = {
    "semicolons": lambda rows: sheet(rows, ";"),
    "tabs": lambda rows: sheet(rows, "\t"),
    "decimal commas": lambda rows: sheet(with_commas(rows), ";"),
    "quoted decimal commas": lambda rows: sheet(with_commas(rows)),
    "byte-order mark": lambda rows: "\ufeff" + sheet(rows),
    "upper case": lambda rows: sheet(rows).upper(),
    "spaced header": lambda rows: sheet([[f" {name.replace('_', ' ').title()} " for name in rows[0]], *rows[1:]]),
    "blank rows": lambda rows: sheet([[], *rows[:4], [""] * len(rows[0]), [], *rows[4:], []]),
    "title": lambda rows: sheet([["Rewards, by step", *[""] * len(rows[0])], [], *rows]),
    "unnamed index": lambda rows: sheet([[i or "", *row] for i, row in enumerate(rows)]),
}


@pytest.mark.parametrize("name", SHEETS)
def test_a_csv_as_spreadsheets_save_it(tmp_path, name):
    (tmp_path / "log.csv").write_bytes(SHEETS[name](cells(flat(TOLD, without=()))).encode())
    assert stories_of(read_dataset(tmp_path / "log.csv")) == TOLD


@pytest.mark.parametrize(
    ("odd", "error"),
    [
        ("{row}", None),
        ("\n,,,,,\n{row}", None),
        ("{row},,", None),
        ('{start},"' + "a long note\n" * 2000 + '"', None),
        ("oops,1,2,false,e0,", "row 1503: 'obs' holds 'oops'"),
        ("0.5,1,2,maybe,e0,", "row 1503: 'done' holds 'maybe'"),
        ("nan,1,2,false,e0,", "row 1503: 'obs' holds nan"),
    ],
    ids=["plain", "blank rows", "more separators", "lines in a cell", "text", "unknown word", "NaN"],
)
def test_an_odd_row_deep_in_a_csv(tmp_path, monkeypatch, odd, error):
    """The blocks before it are read by Arrow, and no row may be lost or repeated at the change."""
    monkeypatch.setattr(plain_csv, "BLOCK_BYTES", 4096)
    starts = [f"{t + 0.5},{t % 3},{t},{t % 100 == 99},e{t // 100}" for t in range(2000)]
    rows = [f"{start},note" for start in starts]
    rows[1500] = odd.format(row=rows[1500], start=starts[1500])
    (tmp_path / "log.csv").write_text("\n".join(["A title", "obs,action,reward,done,episode,note", *rows]))
    if error:
        with pytest.raises(UserError, match=error):
            read_dataset(tmp_path / "log.csv")
        return
    episodes = read_dataset(tmp_path / "log.csv")
    assert episodes.lengths.tolist() == [100] * 20
    assert episodes.columns["obs"][episodes.step_rows].tolist() == [t + 0.5 for t in range(2000)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_arrow_gets_whole_rows_wherever_a_piece_ends(tmp_path, monkeypatch, encoding, line_end):
    rows = [(t + 0.5, f"é{t // 7}") for t in range(300)]
    lines = ["obs,episode", *(f"{obs},{episode}" for obs, episode in rows), ""]
    (path := tmp_path / "log.csv").write_bytes(line_end.join(lines).encode(encoding))
    layout = {"width": 2, "skipped": 1, "delimiter": ",", "decimal": "."}
    for size in range(400, 415):
        monkeypatch.setattr(plain_csv, "BLOCK_BYTES", size)
        batches = plain_csv.plain_batches(path.open(encoding=encoding, newline=""), {0: float, 1: str}, **layout)
        assert [row for batch in batches for row in zip(*(c.to_pylist() for c in batch), strict=True)] == rows


def test_a_mark_that_may_group_thousands_needs_a_setting(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("obs;action;reward;done\n1;0;1,250;1\n")
    with pytest.raises(UserError, match=r"row 2: 'reward' holds 1,250.*dataset.decimal"):
        read_dataset(path)
    assert [read_dataset(path, decimal=mark).returns().item() for mark in ("comma", "point")] == [1.25, 1250]
    path.write_text("obs;action;reward;done\n0,5;0;1.250;1\n")
    with pytest.raises(UserError, match=r"row 2: 'reward' holds '1.250'"):
        read_dataset(path)


def test_an_accountants_negative_is_not_read_as_a_list(tmp_path):
    (tmp_path / "log.csv").write_text("obs,action,reward,done\n1,0,(0.5),1\n")
    with pytest.raises(UserError, match=r"row 2: 'reward' .*not a number"):
        read_dataset(tmp_path / "log.csv")


def test_text_in_a_batch_is_named_by_its_row(tmp_path):
    (tmp_path / "log.json").write_text(
        json.dumps({"obs": [1, "n/a"], "actions": [0, 0], "rewards": [0, 0], "dones": [0, 1]})
    )
    with pytest.raises(UserError, match=r"line 1, row 1 .*n/a"):
        read_dataset(tmp_path / "log.json")


def test_another_encoding_needs_a_setting(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("Größe,action,reward,done\n3,0,1,1\n", "cp1252")
    with pytest.raises(UserError, match=r"dataset.encoding"):
        read_dataset(path)
    assert stories_of(read_dataset(path, encoding="cp1252", columns={"obs": "Größe"}))[0].obs[0] == 3


def test_columns_can_be_chosen_and_cells_can_hold_lists(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('v,x,next_x,next_v,push,gain,over\n2,1,3,4,"[0.5, -1]",7,yes\n')
    (story,) = stories_of(
        read_dataset(path, columns={"obs": ["x", "v"], "actions": "push", "rewards": "gain", "done": "over"})
    )
    assert (story.obs, story.actions, story.rewards) == ([[1, 2], [3, 4]], [[0.5, -1]], [7])


def test_numbered_columns_are_in_numeric_order_and_complete(tmp_path):
    columns = {f"obs_{i}": np.array([i]) for i in reversed(range(12))}
    columns |= dict.fromkeys(("action", "reward", "done"), np.array([1]))
    assert stories_of(read_dataset(write(tmp_path / "a.csv", columns)))[0].obs[0] == list(range(12))
    del columns["obs_5"]
    with pytest.raises(UserError, match="a column is missing among"):
        read_dataset(write(tmp_path / "b.csv", columns))


@pytest.mark.parametrize("suffix", ROW_9)
def test_faults_are_named_with_their_file_and_row(tmp_path, suffix):
    path = tmp_path / f"log{suffix}"

    def refused(name, value, message, **settings):
        columns = flat(TOLD)
        columns[name] = columns[name].astype(float)
        columns[name][9] = value
        with pytest.raises(UserError, match=rf"log{suffix}, {ROW_9[suffix]}.*{message}"):
            read_dataset(write(path, columns), **settings)

    spaces = Spaces(Box(-9, 9, (2,)), Discrete(3))
    refused("observations", np.nan, "holds nan")
    refused("rewards", 1e39, "not a finite number")
    refused("terminals", 2, "a flag is 0 or 1")
    refused("actions", 3, r"outside the space Discrete\(3\)", spaces=spaces)
    refused("actions", 0.5, "outside the space", spaces=spaces)
    refused("observations", 10, "dataset.check_bounds=false", spaces=spaces)
    with pytest.raises(UserError, match=rf"log{suffix}, .*shape \[2\], which does not fit"):
        read_dataset(path, spaces=Spaces(Box(-9, 9, (3,)), Discrete(3)))
    for name in ("actions", "rewards", "terminals"):
        with pytest.raises(UserError, match=f"log{suffix}: the column '{name}' is missing"):
            read_dataset(write(path, flat(TOLD, without=(name, "episode", "step"))))


@pytest.mark.parametrize("suffix", ROW_9)
@pytest.mark.parametrize("share", [0, 0.3, 0.9])
def test_a_cut_off_file_is_refused(tmp_path, suffix, share):
    path = write(tmp_path / f"log{suffix}", flat(TOLD))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)].rstrip(b"\r\nFalseTru,"))
    with pytest.raises(UserError, match=f"log{suffix}.*(cut off|empty)"):
        read_dataset(path)


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".json"])
def test_unequal_lengths_are_named(tmp_path, suffix):
    columns = flat(TOLD)
    columns["actions"] = columns["actions"][:-1]
    with pytest.raises(UserError, match=rf"log{suffix}, .*row \d+.*'actions' has \d+"):
        read_dataset(write(tmp_path / f"log{suffix}", columns))


@pytest.mark.parametrize("odd", [None, [1.0], [1.0, None]])
def test_a_ragged_or_null_row_is_named(tmp_path, odd):
    columns = {name: values.tolist() for name, values in flat(TOLD).items()}
    columns["observations"][9] = odd
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    (tmp_path / "log.json").write_text(json.dumps(columns))
    for name in ("log.parquet", "log.json"):
        with pytest.raises(UserError, match=rf"{name}, .*row 9 .*'observations'"):
            read_dataset(tmp_path / name)


def test_groups_and_structs_are_dict_observations(tmp_path):
    rest = {"actions": [0, 1], "rewards": [1.0, 2.0], "terminals": [0, 1]}
    write(tmp_path / "a.h5", {"observations/x": [[1.0], [2.0]], "observations/arm/angle": [3, 4]} | rest)
    obs = [{"x": [1.0], "arm": {"angle": 3}}, {"x": [2.0], "arm": {"angle": 4}}]
    pq.write_table(pa.table({"observations": obs} | rest), tmp_path / "b.parquet")
    first, second = read_dataset(tmp_path)
    assert first.get_observations(1) == second.get_observations(1) == obs[1]


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_compressed_columns_are_read(tmp_path, protocol, order):
    batch = {name: packed(np.asarray(values, order=order), protocol) for name, values in flat(TOLD).items()}
    (tmp_path / "log.json").write_text(json.dumps({"type": "MultiAgentBatch", "policy_batches": {"only": batch}}))
    assert stories_of(read_dataset(tmp_path / "log.json")) == TOLD


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Toucher(tmp_path / "touched")] * len(flat(TOLD)["rewards"]))
    assert stories_of(read_dataset(write(tmp_path / "unread.npz", flat(TOLD) | {"infos": objects}))) == TOLD
    write(tmp_path / "log.npz", flat(TOLD) | {"observations": objects})
    batch = {name: values.tolist() for name, values in flat(TOLD).items()} | {"observations": packed(objects)}
    (tmp_path / "log.json").write_text(json.dumps(batch))
    for name in ("log.npz", "log.json"):
        with pytest.raises(UserError, match="could run code"):
            read_dataset(tmp_path / name)
    assert not (tmp_path / "touched").exists()


def create_minari(root, monkeypatch, data_format="hdf5", infos=None):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root))
    buffers = []
    for story in TOLD:
        last = np.arange(len(story.rewards)) == len(story.rewards) - 1
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations={"position": np.array(story.obs)},
                actions=np.array(story.actions),
                rewards=story.rewards,
                terminations=last & story.terminated,
                truncations=last & False,
                infos=infos,
            )
        )
    spaces = {"observation_space": Dict(position=Box(-9, 9, (2,), np.float64)), "action_space": Discrete(3)}
    minari.create_dataset_from_buffers("toy/log-v0", buffers, data_format=data_format, **spaces)
    return root / "toy/log-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_by_id_and_by_folder(tmp_path, monkeypatch, data_format):
    folder = create_minari(tmp_path, monkeypatch, data_format)
    for path in ("toy/log-v0", folder, folder / "data", tmp_path):
        episodes = read_dataset(path)
        episodes.columns["obs"] = episodes.columns["obs"]["position"]
        assert stories_of(episodes) == TOLD
    with pytest.raises(UserError, match="minari download"):
        read_dataset("toy/other-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_ragged_minari_episode_is_named_but_ragged_infos_are_not_read(tmp_path, monkeypatch):
    folder = create_minari(tmp_path, monkeypatch, infos={"odd": np.zeros(50)})
    assert len(read_dataset(folder)) == len(TOLD)
    steps = len(TOLD[2].rewards)
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file["episode_2/observations/position"].resize(steps, axis=0)
    with pytest.raises(UserError, match=f"episode 2 .* needs {steps + 1} observations, not {steps}"):
        read_dataset(folder)


def test_files_that_do_not_match_are_named(tmp_path, caplog):
    write(tmp_path / "a.npz", flat(TOLD))
    (tmp_path / "notes.txt").touch()
    read_dataset(tmp_path)
    assert "notes.txt" in caplog.text
    write(tmp_path / "b.npz", flat(TOLD) | {"actions": flat(TOLD)["observations"]})
    with pytest.raises(UserError, match=r"b.npz, row 0 .*in earlier rows"):
        read_dataset(tmp_path)


def test_a_local_plugin_adds_a_format(tmp_path, request):
    manual = (request.config.rootpath / "docs/offline.md").read_text()
    (tmp_path / "npy_reader.py").write_text(re.search(r"```python\n(# file: npy_reader.py.*?)```", manual, re.S)[1])
    rows = np.rec.fromarrays([[0, 1], [1, 1], [2.0, 3.0], [0, 1]], names="obs,action,reward,done")
    np.save(tmp_path / "log.npy", rows)
    assert read_dataset(tmp_path / "log.npy", plugins=[str(tmp_path / "npy_reader.py")]).returns().tolist() == [5]


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.one_in(2)
def test_a_pass_holds_a_small_part_of_the_data(tmp_path, monkeypatch, suffix):
    for module in ("rltrain.datasets.dataset", "rltrain_plugins.datasets.arrays"):
        monkeypatch.setattr(f"{module}.BLOCK_BYTES", 1 << 17)
    obs, zeros = np.zeros((50_000, 50)), np.zeros(50_000)
    columns = {"obs": obs, "actions": zeros, "rewards": zeros, "terminals": np.arange(50_000) % 100 == 99}
    pieces = Dataset(DatasetConfig(path=str(write(tmp_path / f"log{suffix}", columns))))
    tracemalloc.start()
    steps = sum(piece.steps for piece in pieces)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps == 50_000
    assert peak < obs.nbytes / 8
