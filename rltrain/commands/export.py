"""Write a run's policy as ONNX or a torch.export program: raw observations in, greedy env-ready actions out."""

import argparse
import re
from pathlib import Path

from rltrain.commands.options import add_trust
from rltrain.errors import UserError, unknown
from rltrain.persistence.trust import trusting

_FORMATS = ("onnx", "pt2")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain export", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder, or its best.zip or a checkpoint")
    parser.add_argument("--policy", help="of several policies, only this one")
    parser.add_argument("--output", type=Path, help="the file (default: RUN/policy.onnx, or policy-NAME.onnx for each)")
    parser.add_argument("--format", choices=_FORMATS, help="pt2 is torch.export's (default: that of --output, or onnx)")
    add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    with trusting(options.trust):
        _export(options)


def _export(options: argparse.Namespace) -> None:
    kind = options.format or ("pt2" if options.output and options.output.suffix == ".pt2" else "onnx")
    if options.output and (options.output.suffix != f".{kind}" or not options.output.parent.is_dir()):
        raise UserError(f"--output {options.output} must be a .{kind} file in a folder that exists.")

    from rltrain.accelerate import Accelerator
    from rltrain.persistence.policy_file import PolicyFile, run_directory
    from rltrain.serving import onnx_file, torch_file

    saved = PolicyFile(options.run)
    modules = saved.modules(Accelerator(compile=False))
    names = [name for name, module in modules.items() if module.algorithm.learns]  # random play has no network
    if options.policy is not None and options.policy not in names:
        raise unknown("policy", options.policy, names)
    if options.output and len(names) > 1 and options.policy is None:
        raise UserError(f"--output takes one policy, and this run has {', '.join(names)}. Choose with --policy.")
    stem = options.run.stem if options.run.is_file() else "policy"
    for name, suffix in _suffixes(names).items():
        if options.policy in (None, name):
            path = options.output or run_directory(saved.path) / f"{stem}{suffix}.{kind}"
            agents = [agent for agent, policy in saved.policy_of.items() if policy == name]
            lines = (onnx_file if kind == "onnx" else torch_file).export(modules[name], path, agents)
            print(f"Saved in {path}" + ("" if None in agents else f", for {', '.join(map(str, agents))}"))
            print("\n".join(f"  {line}" for line in lines))


def _suffixes(names: list[str]) -> dict[str, str]:
    """A policy's name may be any text, and a file's may not."""
    if len(names) == 1:
        return {names[0]: ""}
    safe = [re.sub(r"[^\w-]", "_", name) for name in names]
    return {name: f"-{safe[i]}" + (f"-{i}" if safe.count(safe[i]) > 1 else "") for i, name in enumerate(names)}
