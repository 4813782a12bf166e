"""One module for each command. Each has `main(arguments)`, and its docstring is its help."""

COMMANDS = {
    "check": "Try an env in seconds, without training",
    "resume": "Continue a run or a sweep",
    "eval": "Evaluate a run, and save a video if asked",
    "export": "Write a run's policy as ONNX",
    "record": "Write a dataset of a run's episodes",
    "report": "Write one HTML page for runs or sweeps",
    "plugins": "List every option of every group, with its package",
}
