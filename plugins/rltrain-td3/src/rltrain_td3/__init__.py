"""Registers this package's options. rltrain imports it at every start, so it imports nothing heavy."""

from rltrain import Register, hookimpl
from rltrain_plugins import ENV, REPLAY


@hookimpl
def rltrain_register(register: Register) -> None:
    register(
        "algorithm",
        "td3",
        "rltrain_td3.td3:TD3",
        "rltrain_td3.td3:TD3Config",
        actions=["bounded Box"],
        needs=[REPLAY],
        brings={"buffer": "uniform"},
        usual={
            "model.hidden": [256, 256],
            "model.activation": "relu",
            "runner.num_envs": 1,
            "runner.fragment_length": 1,
            "stop.default_steps": 20_000,
        },
    )
    register(
        "buffer",
        "combined",
        "rltrain_td3.combined:CombinedBuffer",
        "rltrain_td3.combined:CombinedConfig",
        gives=[REPLAY],
    )
    register("connector", "unit_range", "rltrain_td3.unit_range:UnitRange")
    register(
        "runner", "episodic", "rltrain_td3.episodic:EpisodicRunner", "rltrain_td3.episodic:EpisodicConfig", gives=[ENV]
    )
