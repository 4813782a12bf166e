"""Containers as `print` and `json.dump` write them."""

import json
from collections import OrderedDict, deque, namedtuple

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from datasets.logs import flat, packed, stories, stories_of, take
from rltrain import UserError, read_dataset
from rltrain.spaces import Spaces

Point = namedtuple("Point", "x size speed")
PRINTERS = [
    list,
    tuple,
    np.array,
    torch.tensor,
    lambda values: repr(np.float32(values)),
    lambda values: list(np.float32(values)),
    lambda values: torch.tensor([values], requires_grad=True) * 1,
    lambda values: deque(values, maxlen=3),
    lambda values: Point(*np.float32(values)),
    lambda values: f"Array({values}, dtype=float32, weak_type=True)",
    lambda values: f"tf.Tensor({np.array(values)}, shape=(3,), dtype=float32)",
]


def printed(path, cells, quote='"'):
    rows = (f"{quote}{cell}{quote},0,1,True\n" for cell in cells)
    path.write_text("obs,action,reward,done\n" + "".join(rows))
    return path


@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize("printer", PRINTERS)
def test_a_vector_comes_back_quoted_or_not(tmp_path, printer, quote):
    vectors = (np.random.default_rng(0).integers(-999, 999, (30, 3)) / 8).tolist()
    episodes = read_dataset(printed(tmp_path / "log.csv", map(printer, vectors), quote))
    assert [story.obs[0] for story in stories_of(episodes)] == vectors


@pytest.mark.parametrize("cell", [OrderedDict(a=np.array([1.5, 2]), b=3), "OrderedDict({'a': (1.5, 2), 'b': 3})"])
def test_an_ordered_dict(tmp_path, cell):
    obs = read_dataset(printed(tmp_path / "log.csv", [cell])).columns["obs"]
    assert {key: values[0].tolist() for key, values in obs.items()} == {"a": [1.5, 2], "b": 3}


def test_a_value_that_wraps_onto_another_line_needs_quotes(tmp_path):
    cells = ["tensor([1., 2.],\n       grad_fn=<MulBackward0>)"]
    assert stories_of(read_dataset(printed(tmp_path / "log.csv", cells)))[0].obs[0] == [1, 2]
    with pytest.raises(UserError, match="row 2"):
        read_dataset(printed(tmp_path / "log.csv", cells, quote=""))


def test_an_unknown_object_is_not_blamed_on_the_decimal_mark(tmp_path):
    with pytest.raises(UserError, match=r"row 2: 'obs' holds 'Pose<1.5, 2.5>', which is not a number"):
        read_dataset(printed(tmp_path / "log.csv", ["Pose<1.5, 2.5>"]))


def test_a_tuple_of_unlike_parts_fits_its_space(tmp_path):
    printed(tmp_path / "a.csv", [(np.array([1.5, 2]), 3)])
    (tmp_path / "b.jsonl").write_text(json.dumps({"obs": [[1.5, 2], 3], "action": 0, "reward": 1, "done": True}))
    episodes = read_dataset(tmp_path, spaces=Spaces(Tuple([Box(0, 9, (2,)), Discrete(4)]), Discrete(2)))
    assert [part.tolist() for part in episodes.columns["obs"]] == [[[1.5, 2]] * 4, [3] * 4]


TOLD = stories(np.random.default_rng(5), 4)
COLUMNS = flat(TOLD, without=("step",))
STEPS = [{name: v.tolist() for name, v in take(COLUMNS, row).items()} for row in range(len(COLUMNS["rewards"]))]


@pytest.mark.parametrize("document", [STEPS, {name: values.tolist() for name, values in COLUMNS.items()}])
def test_an_indented_document(tmp_path, document):
    (path := tmp_path / "log.json").write_text(text := json.dumps(document, indent=2))
    assert stories_of(read_dataset(path)) == TOLD
    path.write_text("\n".join(text.splitlines()[:9]))
    with pytest.raises(UserError, match="line 9 is cut off"):
        read_dataset(path)


def test_the_columns_that_rllib_records_as_json(tmp_path):
    with (path := tmp_path / "log.json").open("w") as file:
        for step in map(dict, STEPS):
            arrays = {"obs": step.pop("observations"), "new_obs": step.pop("next_observations")}
            ids = {"eps_id": str(step.pop("episode")), "agent_id": None, "module_id": None}
            print(json.dumps(ids | step | {name: packed(np.array(obs)) for name, obs in arrays.items()}), file=file)
    assert stories_of(read_dataset(path)) == TOLD
