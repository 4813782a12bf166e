import json
import sys
from pathlib import Path
from unittest import mock

import torch

import rltrain
import rltrain.cli

PARTS = Path(__file__).with_name("parts.py")
QUICK = ["compile=false", "logger=[jsonl]", "model.hidden=[8]", "runner.num_envs=2", "runner.fragment_length=16"]
TINY_PPO = [*QUICK, "algorithm.epochs=1", "algorithm.batch_size=32", "eval.episodes=2", "metrics.every_steps=32"]


def command(*arguments):
    """Run the command line in this process. Returns 0, an exit code, or the message of a user error."""
    with mock.patch.object(sys, "argv", ["rltrain", *map(str, arguments)]):
        try:
            rltrain.cli.main()
        except SystemExit as stop:
            return stop.code
    return 0


def train(folder, *overrides, base=TINY_PPO, **options):
    return rltrain.train([*base, "stop.env_steps=64", f"hydra.run.dir='{folder}'", *overrides], **options)


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    modules = rltrain.load_policy(folder).modules.values()
    return torch.cat([weight.flatten() for module in modules for weight in module.parameters()])
