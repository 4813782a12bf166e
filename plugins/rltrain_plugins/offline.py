"""Registers the plugins of offline training."""

from rltrain import Register, hookimpl
from rltrain_plugins import REPLAY

_TABLES = {
    "minari": "minari_folder:MinariTable",
    "hdf5": "arrays:Hdf5Table",
    "d3rlpy": "arrays:D3rlpyTable",
    "npz": "arrays:NpzTable",
    "rllib": "rllib_json:RllibTable",
    "rllib_episodes": "rllib_episodes:RllibEpisodeTable",
    "parquet": "parquet:ParquetTable",
    "csv": "spreadsheet:CsvTable",
}


@hookimpl
def rltrain_register(register: Register) -> None:
    def algorithm(name: str, factory: str, updates: int, actions: list[str] | None = None) -> None:
        module = f"{__package__}.algorithms.{name}"
        register(
            "algorithm",
            name,
            f"{module}:{factory}",
            f"{module}:{name.upper()}Config",
            brings={"buffer": "uniform", "runner": "offline"},
            usual={
                "model.hidden": [128, 128],
                "model.layer_norm": True,
                "model.activation": "relu",
                "stop.default_steps": updates,
                "runner.num_envs": 1,  # for fine-tuning online
                "runner.fragment_length": 1,
            },
            needs=[REPLAY],
            actions=actions,
        )

    algorithm("cql", "cql", 6_000, ["bounded Box", "Discrete"])
    algorithm("iql", "IQL", 8_000, ["bounded Box", "Discrete"])
    algorithm("bc", "BC", 5_000)

    runner = f"{__package__}.runners.offline"
    register("runner", "offline", f"{runner}:OfflineRunner", f"{runner}:OfflineConfig", usual={"env.id": None})

    for name, table in _TABLES.items():
        register("dataset", name, f"{__package__}.datasets.{table}")
