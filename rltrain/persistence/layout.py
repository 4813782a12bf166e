"""The names of a run directory's files."""

CONFIG_FILE = "config.yaml"
RESULT_FILE = "result.json"
RUN_FILE = "run.json"
POLICY_FILE = "policy.zip"
BEST_FILE = "best.zip"
