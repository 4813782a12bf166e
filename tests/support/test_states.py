import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rltrain import UserError
from rltrain.support import states

PLAIN = st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats() | st.text(st.characters())
SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes(), SHAPES)
TENSORS = st.builds(
    lambda shape, dtype: torch.arange(2 * np.prod(shape)).to(dtype).view(*shape, 2)[..., 1],  # with gaps
    SHAPES,
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
LEAVES = PLAIN | ARRAYS | ARRAYS.map(lambda array: array.T[()]) | TENSORS
KEYS = st.text() | st.integers() | st.none() | st.tuples(st.integers(), st.text())
TREES = st.recursive(
    LEAVES,
    lambda trees: (
        st.lists(trees)
        | st.lists(trees).map(tuple)
        | st.lists(trees).map(lambda items: np.fromiter(items, object, len(items)))
        | st.dictionaries(KEYS, trees)
    ),
    max_leaves=8,
)


def described(value):
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return type(value), list(map(described, value))
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    return type(value), repr(value)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TREES)
def test_a_state_comes_back_with_its_types_and_values(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "state.zip"
    states.save(path, {"tree": tree}, version=1)
    assert described(states.load(path, version=1)["tree"]) == described(tree)


def test_a_flipped_bit_is_noticed_or_changes_nothing(tmp_path):
    path, state = tmp_path / "state.zip", {"weights": torch.arange(4.0), "steps": 7}
    states.save(path, state, version=1)
    whole, noticed = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            assert described(states.load(path, version=1)) == described(state)
        except UserError:
            noticed += 1
    assert noticed > 16


def test_an_object_is_refused_and_the_old_file_stays(tmp_path):
    states.save(tmp_path / "state.zip", {"steps": 7}, version=1)
    with pytest.raises(TypeError, match="holds a set"):
        states.save(tmp_path / "state.zip", {"seen": {1, 2}}, version=1)
    assert states.load(tmp_path / "state.zip", version=1) == {"steps": 7}
