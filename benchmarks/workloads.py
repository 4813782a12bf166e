"""What is timed, and against whom."""

import json
from dataclasses import asdict, dataclass

TORCH, GYMNASIUM = "torch==2.16.0", "gymnasium[box2d,mujoco]==1.4.0"
# Their pins clash, so each has an environment of its own.
REQUIREMENTS = {
    "sb3": [
        TORCH,
        GYMNASIUM,
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.2",
        "ale-py==0.12.1",
        "opencv-python-headless",
    ],
    "sbx": [TORCH, GYMNASIUM, "sbx-rl==0.28.0"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9"],
    "rllib": [TORCH, "ray[rllib]==2.61.0", "pettingzoo==1.28.0", "mpe2"],
    "d3rlpy": [TORCH, "d3rlpy==2.8.1", "pandas", "pyarrow", "minari[hdf5]", "pillow"],
    "tianshou": [TORCH, "tianshou==2.1.0"],
    "cpprb": ["cpprb"],
    "zoo": ["--no-deps", "rl_zoo3==2.9.2"],  # for its files of settings
}


@dataclass(frozen=True)
class Peer:
    name: str
    environment: str
    script: str
    arguments: tuple[str, ...] = ()


SB3, SBX = Peer("SB3", "sb3", "sb3_peer.py"), Peer("SBX", "sbx", "sb3_peer.py", ("sbx",))
REJAX = Peer("rejax", "rejax", "rejax_peer.py")
TENSOR = ("env.id=rltrain_plugins.tensor_envs:CartPole",)


@dataclass(frozen=True)
class Shape:
    """A run off the tuned path. `passes` is PPO's epochs, or the updates for each fragment of DQN and SAC."""

    algorithm: str
    env: str
    num_envs: int
    fragment: int
    batch: int
    passes: int
    hidden: tuple[int, ...]

    def overrides(self) -> list[str]:
        ratio = self.passes / (self.num_envs * self.fragment)
        replay = [f"algorithm.replay_ratio={ratio}", "algorithm.learning_starts=100", "buffer.n_step=1"]
        plain_dqn = ["algorithm.double=false", "algorithm.dueling=false", "algorithm.target_every=128"]
        own = {"ppo": [f"algorithm.epochs={self.passes}"], "dqn": [*replay, *plain_dqn], "sac": replay}
        rates = ["algorithm.lr=3e-4", "algorithm.lr_schedule=constant"] if self.algorithm != "sac" else []
        env = self.env.replace("wide_envs:", "benchmarks/wide_envs.py:")
        sizes = [f"runner.num_envs={self.num_envs}", f"runner.fragment_length={self.fragment}"]
        sizes += [f"algorithm.batch_size={self.batch}", f"model.hidden={list(self.hidden)}"]
        sizes += [f"model.activation={'tanh' if self.algorithm == 'ppo' else 'relu'}", "model.layer_norm=false"]
        sizes += ["algorithm.noise_hold=1"]
        return [f"algorithm={self.algorithm}", f"env.id={env}", *sizes, *own[self.algorithm], *rates, "compile=true"]

    def __str__(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Workload:
    """Without a `shape`, it is the preset `bench/<name>`."""

    steps: int
    peers: tuple[Peer, ...]
    variants: tuple[str, ...] = ()
    """Overrides that each give one more row."""
    shape: Shape | None = None
    like: str | None = None
    """The workload that this one is, but for `overrides`."""
    overrides: tuple[str, ...] = ()


MAIN = {
    "ppo_small": Workload(100_000, (SB3, SBX)),
    "ppo_wide": Workload(2_000_000, (SB3, SBX), ("normalize=false",)),
    "ppo_small_tensor": Workload(1_000_000, (REJAX,), ("normalize=false",), like="ppo_small", overrides=TENSOR),
    "ppo_wide_tensor": Workload(3_000_000, (REJAX,), ("normalize=false",), like="ppo_wide", overrides=TENSOR),
    "ppo_mujoco": Workload(30_000, (SB3, SBX)),
    "dqn": Workload(12_000, (SB3, SBX), ("threads=1",)),
    "sac": Workload(2_000, (SB3, SBX), ("precision=bf16",)),
    "xqc": Workload(4_000, (Peer("SBX CrossQ", "sbx", "sb3_peer.py", ("sbx",)),)),
    "rainbow": Workload(10_000, (Peer("Tianshou", "tianshou", "tianshou_peer.py"),)),
    "hindsight": Workload(
        4_000,
        (SB3, SBX),
        shape=Shape("sac", "wide_envs:Reach-v0", 1, 8, 128, 8, (128, 128)),
        overrides=("buffer=hindsight",),
    ),
    "cql": Workload(200, (Peer("d3rlpy", "d3rlpy", "d3rlpy_peer.py"),)),
    "ppo_lstm": Workload(16_000, (Peer("sb3-contrib", "sb3", "sb3_contrib_peer.py"),)),
    "ppo_multi": Workload(20_000, (Peer("RLlib", "rllib", "rllib_peer.py"),)),
    "ppo_atari": Workload(5_120, (Peer("SB3", "sb3", "sb3_atari_peer.py"),)),
}


def _wide(steps: int, *shape: object, peers: tuple[Peer, ...] = (SB3, SBX)) -> Workload:
    return Workload(steps, peers, shape=Shape(*shape))


WIDE = {
    "lunar_ppo": _wide(24_576, "ppo", "LunarLander-v3", 16, 256, 128, 4, (64, 64)),
    "lunar_dqn_batch_37": _wide(3_000, "dqn", "LunarLander-v3", 1, 4, 37, 2, (128, 128)),
    "hopper_sac": _wide(600, "sac", "Hopper-v5", 1, 1, 256, 1, (256, 256)),
    "humanoid_ppo": _wide(6_144, "ppo", "Humanoid-v5", 4, 256, 256, 5, (256, 256)),
    "dict_ppo": _wide(24_576, "ppo", "wide_envs:DictPendulum-v0", 8, 256, 256, 4, (64, 64), peers=(SB3,)),
    "image_ppo": _wide(3_072, "ppo", "wide_envs:Catch-v0", 8, 64, 128, 4, (), peers=(SB3,)),
    "one_env": _wide(12_288, "ppo", "Acrobot-v1", 1, 2048, 64, 10, (64, 64)),
    "envs_1024": _wide(98_304, "ppo", "MountainCar-v0", 1024, 16, 4096, 2, (64, 64)),
    "width_32_batch_333": _wide(29_970, "ppo", "MountainCarContinuous-v0", 9, 111, 333, 4, (32, 32)),
    "width_1024": _wide(3_072, "ppo", "Acrobot-v1", 8, 64, 256, 4, (1024, 1024)),
}
WORKLOADS = MAIN | WIDE
OPERATIONS = {
    "replay": ("replay.py", "cpprb"),
    "slices": ("episode_slices.py", "rllib"),
    "serving": ("serving.py", "sb3"),
    "reading": ("reading.py", "d3rlpy"),
}
