"""The names of a run directory's files."""

CONFIG_FILE = "config.yaml"
RESULT_FILE = "result.json"
RUN_FILE = "run.json"
POLICY_FILE = "policy.zip"
BEST_FILE = "best.zip"
CHECKPOINTS_FOLDER = "checkpoints"
SOURCES_FOLDER = "sources"
METRICS_FILE = "metrics.jsonl"
OWN_NAMES = (
    CONFIG_FILE,
    RESULT_FILE,
    RUN_FILE,
    POLICY_FILE,
    BEST_FILE,
    CHECKPOINTS_FOLDER,
    SOURCES_FOLDER,
    METRICS_FILE,
)
