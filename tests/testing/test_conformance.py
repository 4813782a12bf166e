from pathlib import Path

import pytest

from commands.support import PARTS
from rltrain import testing

pytestmark = pytest.mark.usefixtures("scratch")

PPO = ["algorithm.epochs=1", "model.hidden=[8]"]
REPLAY = ["algorithm.learning_starts=32", "algorithm.replay_ratio=0.05", "model.hidden=[8]", "runner=local"]
USUAL = {"algorithm": REPLAY, "buffer": [], "connector": PPO, "model": PPO, "runner": PPO}
BUILT_IN = [
    ("algorithm", "ppo", PPO),
    *(("algorithm", name, REPLAY) for name in ("dqn", "sac", "cql", "iql", "bc", "td3")),
    ("algorithm", "xqc", [*REPLAY, "algorithm.critic_hidden=[8]", "algorithm.atoms=5"]),
    ("algorithm", "rainbow", [*REPLAY, "algorithm.width=8", "algorithm.atoms=5"]),
    ("algorithm", "pqn", PPO),
    ("algorithm", "qmix", REPLAY),
    ("algorithm", "ppo", [*PPO, "algorithm.noise_color=1"]),
    ("algorithm", "dqn", [*REPLAY, "connector=[rnd]"]),
    ("buffer", "rollout", []),
    *(
        ("buffer", name, overrides)
        for name in ("uniform", "prioritized", "reservoir", "mixin", "team")
        for overrides in ([], ["buffer.capacity=20", "buffer.n_step=3"])
    ),
    *(
        ("connector", name, PPO)
        for name in ("normalize_obs", "normalize_reward", "clip_reward", "frame_stack", "prev_action_reward", "rnd")
    ),
    ("model", "mlp", PPO),
    ("model", "cnn", [*PPO, f"env.id={PARTS}:Picture", "model.channels=[2]"]),
    *(("model", name, [*PPO, "model.width=8", "model.max_seq_len=4"]) for name in ("lstm", "gru", "gtrxl")),
    ("runner", "local", [*PPO, "connector=[frame_stack]"]),
    ("runner", "subprocess", [*PPO, "connector=[frame_stack]"]),
]


@pytest.mark.parametrize(("kind", "name", "overrides"), BUILT_IN, ids=[case[1] for case in BUILT_IN])
@pytest.mark.one_in(37)
def test_the_built_ins_pass_and_stay_wholly_compiled(warnings, kind, name, overrides):
    getattr(testing, f"check_{kind}")(name, overrides)
    assert [warning for warning in warnings if "eagerly" in warning] == []


@pytest.mark.one_in(13)
@pytest.mark.parametrize(
    ("kind", "name", "complaint"),
    [
        ("buffer", "NeverTerminates", "terminated episode, discounts is"),
        ("buffer", "ForgetsItsGenerator", "After load_state_dict"),
        ("buffer", "IgnoresPriorities", "highest priority"),
        ("connector", "Widens", "observation_space says"),
        ("connector", "CentresTheBatch", "that row alone"),
        ("connector", "CountsInAnAttribute", "killed and resumed"),
        ("connector", "OverwritesRewards", "env's own columns"),
        ("model", "IgnoresStarted", "`started` is false"),
        ("model", "WrongWidth", "its width is 4"),
        ("algorithm", "MeansOverPadding", "Padding changes actor_loss"),
        ("algorithm", "PeeksAtTheRecorder", "With recorded steps"),
        ("runner", "TruncatesNothing", "truncated is not the env's"),
        ("runner", "Miscounts", "counted"),
    ],
)
def test_a_mistake_is_named(kind, name, complaint):
    with pytest.raises(AssertionError, match=complaint):
        getattr(testing, f"check_{kind}")(name, [f"plugins=[{Path(__file__).with_name('faulty.py')}]", *USUAL[kind]])
