"""rltrain's defaults for Hydra's launchers. What the user has set stays."""

from collections.abc import Sequence

from omegaconf import DictConfig, OmegaConf, open_dict

from rltrain.config import compose
from rltrain.errors import require

_EXTRAS = {
    "hydra/launcher=joblib": ("hydra_joblib_launcher", "joblib"),
    "hydra/launcher=submitit_local": ("hydra_submitit_launcher", "submitit"),
    "hydra/launcher=submitit_slurm": ("hydra_submitit_launcher", "submitit"),
}
_REQUEUES = 20
SUBMITIT = ("LocalLauncher", "SlurmLauncher")


def require_extras(overrides: Sequence[str]) -> None:
    for package, extra in (_EXTRAS[override] for override in overrides if override in _EXTRAS):
        require(f"hydra_plugins.{package}", extra=extra)


def class_name(plugin: DictConfig) -> str:
    return str(plugin["_target_"]).rpartition(".")[2]


def set_up_launcher(config: DictConfig) -> dict[str, str]:
    """Run as many jobs at once as there are cores for. Returns the environment variables that they need."""
    launcher, sweeper = config.hydra.launcher, config.hydra.sweeper
    threads, learners = _largest(config, "threads"), _largest(config, "learners")
    # A runner that chooses its own number of workers has at least two for each learner.
    workers = _largest(config, "runner.workers", unset=2 * learners if "workers" in config.runner else 1)
    cores_per_job = max(learners * threads, workers)
    environment = {"OMP_NUM_THREADS": str(threads)}  # for an env's own NumPy
    if class_name(launcher) == "JoblibLauncher":
        # joblib keeps its workers between calls, with the working directory and environment that they started in.
        require("joblib.externals.loky", extra="joblib").get_reusable_executor(reuse=True).shutdown()
        if launcher.n_jobs == -1:
            launcher.n_jobs = max(1, require("joblib", extra="joblib").cpu_count() // cores_per_job)
        if launcher.batch_size == "auto":
            launcher.batch_size = "1"  # after a few finished jobs, joblib would hand one worker all the long ones
        environment["TQDM_DISABLE"] = "1"  # the jobs' progress bars would overwrite one another
    elif class_name(launcher) == "LocalLauncher":
        # submitit starts all the jobs that it is given, and kills them a second after Ctrl-C unless it is deaf to that.
        if sweeper.get("max_batch_size", 0) is None:
            sweeper.max_batch_size = max(1, require("joblib", extra="submitit").cpu_count() // cores_per_job)
        with open_dict(launcher):
            launcher.setup = ["trap '' INT", *launcher.get("setup", ())]
    elif class_name(launcher) == "SlurmLauncher":
        launcher.cpus_per_task = launcher.cpus_per_task or cores_per_job
        if not any(item.startswith("hydra.launcher.max_num_timeout=") for item in config.hydra.overrides.hydra):
            launcher.max_num_timeout = launcher.max_num_timeout or _REQUEUES
    return environment


def _largest(config: DictConfig, key: str, *, unset: int = 1) -> int:
    values = [OmegaConf.select(config, key)]
    for override in map(compose.parse, compose.task_overrides(config.hydra)):
        if override.key_or_group == key and override.is_discrete_sweep():
            values += override.sweep_iterator()
    return max((value for value in values if isinstance(value, int) and value > 0), default=unset)
