import copy
import itertools
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

from episodes.support import add_counting_step, chunk_summary, counting_episode, getters, plain
from rltrain import SingleAgentEpisode

both_forms = pytest.mark.parametrize("form", [lambda episode: episode, SingleAgentEpisode.to_numpy], ids=["list", "np"])


@both_forms
@pytest.mark.parametrize(("from_start", "fill"), list(itertools.product([False, True], [None, 0])))
def test_getters_follow_the_index_rules(form, from_start, fill):
    episode = form(counting_episode(5).slice(slice(2, None), len_lookback_buffer=2))
    options = {"neg_index_as_lookback": from_start, "fill": fill}
    for name, get in getters(episode).items():
        stored = dict(enumerate(getters(counting_episode(5))[name](), start=-2))
        end = max(stored) + 1
        position = {index: index + end if index < 0 and not from_start else index for index in range(-8, 8)}
        for index, found in position.items():
            if found in stored or fill is not None:
                assert plain([get(index, **options), *get([index], **options)]) == [stored.get(found, fill)] * 2
            else:
                with pytest.raises(IndexError, match=f"Index {index} is out of range"):
                    get(index, **options)
        for start, stop, stride in itertools.product([None, *position], [None, *position], [1, 2]):
            wanted = range(position.get(start, 0), position.get(stop, end), stride)
            expected = [stored.get(found, fill) for found in wanted if found in stored or fill is not None]
            assert plain(get(slice(start, stop, stride), **options)) == expected


@both_forms
def test_slices_split_nest_and_play_on(form):
    episode = form(counting_episode(4, terminated=True))
    whole = chunk_summary(counting_episode(4, terminated=True))
    for a, b in itertools.combinations_with_replacement(range(5), 2):
        joined = episode[:a]
        joined.concat_episode(episode.slice(slice(a, b), len_lookback_buffer=1))
        joined.concat_episode(episode[b:])
        assert chunk_summary(joined) == whole
        assert chunk_summary(episode[a:][: b - a]) == chunk_summary(episode[a:b])
        if b < 4:
            assert chunk_summary(episode[:b]) == chunk_summary(counting_episode(b))
            branch = episode[a:b]
            branch.add_env_step(-1, -1, -1, extra_model_outputs={"logp": 1})
            assert plain(branch.get_observations()) == [*range(a, b + 1), -1]
    assert chunk_summary(episode) == whole


@both_forms
def test_fill_keeps_the_shape_after_slicing(form):
    frames = [np.full((2, 2), value, np.uint8) for value in (1, 2, 3, 4)]
    episode = form(SingleAgentEpisode(observations=frames, actions=[0] * 3, rewards=[0] * 3, len_lookback_buffer=0))
    for chunk in (episode, episode[:2]):
        stack = np.asarray(chunk.get_observations(slice(-2, 1), neg_index_as_lookback=True, fill=0))
        assert (stack.shape, stack.dtype, stack[:, 0, 0].tolist()) == ((3, 2, 2), np.uint8, [0, 0, 1])
    assert episode.get_observations(9, fill=-1).tolist() == [[-1, -1], [-1, -1]]


def test_fill_takes_its_shape_from_the_space_or_the_parent():
    episode = SingleAgentEpisode(action_space=spaces.Dict(move=spaces.Box(0, 1, (2,)), fire=spaces.Discrete(2)))
    episode.add_env_reset(0)
    assert plain(episode.get_actions(-1, fill=0)) == {"move": [0, 0], "fire": 0}
    assert episode.get_extra_model_outputs("state", -1, fill=0) == 0
    episode.add_env_step(1, episode.action_space.sample(), 0, extra_model_outputs={"state": np.ones(3)})
    assert copy.copy(episode.cut()).get_extra_model_outputs("state", -1, fill=0).tolist() == [0, 0, 0]


def test_lookback_is_not_data():
    episode = SingleAgentEpisode(observations=[0, 1, 2], actions=[7, 8], rewards=[1, 1])
    assert (len(episode), episode.get_return()) == (0, 0)
    with pytest.raises(IndexError):
        episode.get_actions(0)
    episode.add_env_step(3, 9, 1)
    assert (episode.get_actions(0), episode.get_actions(slice(-3, None))) == (9, [7, 8, 9])


def test_what_is_added_is_copied():
    reused, episode = np.zeros(1), SingleAgentEpisode()
    observation, infos = {"parts": (reused,)}, {"list": [reused], "lock": threading.Lock()}
    episode.add_env_reset(observation, infos)
    reused += 1
    episode.add_env_step(observation, reused, 0, infos, extra_model_outputs={"logp": reused})
    reused += 1
    assert plain(episode.get_observations()) == [{"parts": [[0]]}, {"parts": [[1]]}]
    assert plain([info["list"] for info in episode.get_infos()]) == [[[0]], [[1]]]
    assert plain([episode.get_actions(0), episode.get_extra_model_outputs("logp", 0)]) == [[1], [1]]


def test_trees_become_trees_of_arrays_and_stay_so():
    episode = SingleAgentEpisode()
    episode.add_env_reset({"x": np.zeros(2), "pair": (0, "a")})
    episode.to_numpy().add_env_step({"x": np.ones(2), "pair": (1, "bb")}, 0, 0)
    expected = {"x": [[0, 0], [1, 1]], "pair": [[0, 1], ["a", "bb"]]}
    assert plain(episode.get_observations()) == plain(episode.to_numpy().get_observations([0, 1])) == expected
    assert episode.get_infos() == [{}, {}]


@both_forms
def test_a_pickled_slice_holds_only_its_own_rows_and_plays_on(form):
    chunk = form(counting_episode(2000)).slice(slice(5, 7), len_lookback_buffer=1)
    assert len(pickle.dumps(chunk)) < 2000
    restored = pickle.loads(pickle.dumps(chunk))
    add_counting_step(restored)
    assert plain(restored.get_actions(slice(-9, None))) == [14, 15, 16, 17]
    assert len(chunk) == 2


def test_a_nan_observation_can_be_a_boundary():
    episode = SingleAgentEpisode(observations=[np.array([np.nan])])
    successor = copy.deepcopy(episode.cut())
    successor.add_env_step(np.ones(1), 0, 1)
    episode.concat_episode(successor)
    assert len(episode) == 1


def continuation(observation=2, **outputs):
    data = {"observations": [observation, 3], "actions": [0], "rewards": [0], "extra_model_outputs": outputs}
    return SingleAgentEpisode("e", **data, t_started=2, len_lookback_buffer=0)


@pytest.mark.parametrize(
    ("done", "misuse", "message"),
    [
        (False, lambda episode: episode.add_env_reset(0), "already reset"),
        (False, lambda episode: episode.add_env_step(0, 0, 0), "same extra model outputs"),
        (False, lambda episode: episode.add_env_step(0, 0, None), "one number"),
        (False, lambda episode: episode.add_env_step(0, 0, 0, extra_model_outputs={"obs": 0}), "cannot name"),
        (False, lambda episode: episode.concat_episode(counting_episode(3)[1:]), "ends at t=2"),
        (False, lambda episode: episode.concat_episode(counting_episode(3, id_="f")[2:]), "different episodes"),
        (False, lambda episode: episode.concat_episode(continuation(9, logp=[0])), "different observations"),
        (False, lambda episode: episode.concat_episode(continuation()), "same extra model outputs"),
        (False, lambda episode: episode.get_extra_model_outputs("value"), r"only \['logp'\]"),
        (False, lambda episode: episode.get_actions(0.5), "Indices are"),
        (False, lambda episode: episode.get_actions(slice(None, None, -1)), "forwards"),
        (False, lambda episode: episode[0], "takes a slice"),
        (False, lambda episode: episode[::2], "stride"),
        (True, add_counting_step, "is done"),
        (True, lambda episode: episode.cut(), "is done"),
        (True, lambda episode: episode.concat_episode(continuation(logp=[0])), "is done"),
    ],
)
def test_misuse_is_named_and_changes_nothing(done, misuse, message):
    episode = counting_episode(2, truncated=done)
    with pytest.raises(ValueError, match=message):
        misuse(episode)
    assert chunk_summary(episode) == chunk_summary(counting_episode(2, truncated=done))


@pytest.mark.parametrize(
    "change", [{"actions": [0, 0]}, {"rewards": []}, {"infos": [{}]}, {"extra_model_outputs": {"logp": []}}]
)
def test_column_lengths_must_agree(change):
    with pytest.raises(ValueError, match="lengths disagree"):
        SingleAgentEpisode(**{"observations": [0, 1], "actions": [0], "rewards": [0]} | change)


def test_a_wrong_shape_is_named_with_its_space():
    space = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3,))]))
    episode = SingleAgentEpisode(observation_space=space)
    with pytest.raises(ValueError, match=r"observation\['arm'\]\[1\] has shape \(2,\), which does not fit Dict\("):
        episode.add_env_reset({"arm": (0, np.zeros(2))})
    with pytest.raises(ValueError, match=r"not a dict with the keys \['arm'\]"):
        episode.add_env_reset({"leg": 0})
    with pytest.raises(ValueError, match="add_env_reset"):
        episode.add_env_step(space.sample(), 0, 0)


def test_ragged_observations_form_no_array():
    episode = SingleAgentEpisode(observations=[np.zeros(2), np.zeros(3)], actions=[0], rewards=[0])
    with pytest.raises(ValueError, match="'obs' differ in shape"):
        episode.to_numpy()


def test_repr():
    chunk = counting_episode(3, terminated=True).slice(slice(1, None), len_lookback_buffer=1)
    assert repr(chunk) == "SingleAgentEpisode(id='e', t=1..3, lookback=1, return=4, terminated)"


def test_episodes_import_neither_torch_nor_numba():
    code = "import sys; from rltrain import Episodes; print(sorted({'torch', 'numba'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
