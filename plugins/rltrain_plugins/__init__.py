"""The built-in plugins. They register, and use the core, exactly as a third party's would."""

from rltrain import Register, hookimpl

FRESH = "epochs over fresh steps"
REPLAY = "replay"
SEQUENCES = "sequences"
ENV = "an env to step"
TEAMS = "the steps of whole teams"


@hookimpl
def rltrain_register(register: Register) -> None:
    def add(kind: str, name: str, module: str, factory: str, config: str = "", **declarations: object) -> None:
        path = f"{__name__}.{kind}s.{module}"
        register(kind, name, f"{path}:{factory}", *([f"{path}:{config}"] if config else []), **declarations)

    add("algorithm", "ppo", "ppo", "PPO", "PPOConfig", needs=[FRESH, ENV])
    off_policy = {"needs": [REPLAY], "brings": {"buffer": "uniform"}}
    layers = {"model.hidden": [128, 128], "model.activation": "relu", "model.layer_norm": True, "runner.num_envs": 1}
    dqn = layers | {"runner.fragment_length": 16, "buffer.n_step": 3, "stop.default_steps": 50_000}
    add("algorithm", "dqn", "dqn", "DQN", "DQNConfig", actions=["Discrete"], usual=dqn, **off_policy)
    sac = layers | {"runner.fragment_length": 8, "stop.default_steps": 20_000}
    add("algorithm", "sac", "sac", "SAC", "SACConfig", actions=["bounded Box", "Discrete"], usual=sac, **off_policy)
    add("algorithm", "xqc", "xqc", "XQC", "XQCConfig", actions=["bounded Box"], usual=sac, **off_policy)
    normed = {"model.activation": "relu", "model.layer_norm": True}
    rainbow = {key: value for key, value in dqn.items() if key != "model.hidden"}
    add(
        "algorithm",
        "rainbow",
        "rainbow",
        "Rainbow",
        "RainbowConfig",
        actions=["Discrete"],
        usual=rainbow,
        needs=[REPLAY],
        brings={"buffer": "prioritized"},
    )
    pqn = normed | {"runner.num_envs": 16, "runner.fragment_length": 32, "stop.default_steps": 200_000}
    add("algorithm", "pqn", "pqn", "PQN", "PQNConfig", actions=["Discrete"], usual=pqn, needs=[FRESH, ENV])
    unwaiting = {"brings": {"runner": "subprocess"}, "usual": {"runner.asynchronous": True}}
    add("algorithm", "appo", "appo", "APPO", "APPOConfig", needs=[FRESH, ENV], **unwaiting)
    qmix = layers | {"runner.num_envs": 8, "runner.fragment_length": 16, "buffer.n_step": 3}
    add(
        "algorithm",
        "qmix",
        "qmix",
        "QMIX",
        "QMIXConfig",
        actions=["Discrete"],
        usual=qmix,
        needs=[REPLAY, TEAMS],
        brings={"buffer": "team"},
    )
    add("algorithm", "random", "random", "Random", "RandomConfig")

    add("buffer", "rollout", "rollout", "RolloutBuffer", gives=[FRESH, SEQUENCES])
    for name in ("uniform", "prioritized", "reservoir", "mixin", "hindsight"):
        needs = [ENV] if name == "mixin" else []
        gives = [REPLAY] if name == "reservoir" else [REPLAY, SEQUENCES]
        usual = {"dataset.share": None} if name == "mixin" else {}  # it sets the share of fresh steps itself
        names = f"{name.title()}Buffer.from_config", f"{name.title()}Config"
        add("buffer", name, name, *names, gives=gives, needs=needs, usual=usual)
    teams = [REPLAY, SEQUENCES, TEAMS]
    register(
        "buffer",
        "team",
        f"{__name__}.buffers.team:TeamBuffer.from_config",
        f"{__name__}.buffers.prioritized:MaybePrioritizedConfig",
        gives=teams,
    )

    add("runner", "local", "local", "LocalRunner", "LocalConfig", gives=[ENV])
    add("runner", "subprocess", "subprocess", "SubprocessRunner", "SubprocessConfig", gives=[ENV])
    add("runner", "ray", "ray", "RayRunner", "RayConfig", gives=[ENV])

    add("model", "auto", "feedforward", "Auto", "CNNConfig")
    add("model", "mlp", "feedforward", "MLP", "MLPConfig")
    add("model", "cnn", "feedforward", "CNN", "CNNConfig")
    add("model", "lstm", "recurrent", "LSTM", "RecurrentConfig", needs=[SEQUENCES])
    add("model", "gru", "recurrent", "GRU", "RecurrentConfig", needs=[SEQUENCES])
    add("model", "gtrxl", "gtrxl", "GTrXL", "GTrXLConfig", needs=[SEQUENCES])

    add("env", "gymnasium", "selection", "source_for", "GymnasiumConfig")
    atari = {"model.hidden": [], "stop.default_steps": 2_000_000}
    add(
        "env",
        "atari",
        "atari",
        "AtariSource",
        "AtariConfig",
        usual=atari,
        brings={"connector": ["frame_stack", "clip_reward"]},
    )
    add("env", "envpool", "envpool_source", "EnvPoolSource", "EnvPoolConfig")
    add("env", "pettingzoo", "pettingzoo_source", "PettingZooSource", "PettingZooConfig")

    add("connector", "normalize_obs", "normalize", "NormalizeObs", "NormalizeConfig")
    add("connector", "normalize_reward", "normalize", "NormalizeReward", "NormalizeConfig")
    add("connector", "clip_reward", "clip_reward", "ClipReward", "ClipRewardConfig")
    add("connector", "frame_stack", "frame_stack", "FrameStack", "FrameStackConfig")
    add("connector", "prev_action_reward", "prev_action_reward", "PrevActionReward", "PrevActionRewardConfig")
    add("connector", "rnd", "rnd", "RND", "RNDConfig", needs=[ENV])

    add("callback", "stop_on_plateau", "stop_on_plateau", "StopOnPlateau", "StopOnPlateauConfig")
    add("callback", "keep_policy", "keep_policy", "KeepPolicy", "KeepPolicyConfig")
    add("callback", "record_video", "record_video", "RecordVideo", "RecordVideoConfig")

    add("logger", "console", "console", "ConsoleLogger")
    add("logger", "jsonl", "jsonl", "JsonlLogger")
    add("logger", "tensorboard", "tensorboard", "TensorBoardLogger", "TensorBoardConfig")
    add("logger", "wandb", "wandb", "WandbLogger", "WandbConfig")
    add("logger", "mlflow", "mlflow", "MLflowLogger", "MLflowConfig")
