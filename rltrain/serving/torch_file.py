"""Writes a policy as a `torch.export` program, after checking that it acts as the policy does."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.serving import tracing
from rltrain.support import files

_NOTES = "rltrain.json"


def export(module: PolicyModule, path: Path, agents: Sequence[Agent] = ()) -> list[str]:
    """Returns a line for each input and output."""
    files.check_replaceable(path, _NOTES.encode())
    for weight in module.parameters():  # an optimiser lays them out in one block, and the format wants each whole
        weight.requires_grad_(False).data = weight.data.clone()
    step, content = tracing.step_of(module), io.BytesIO()
    blanks = step.blank_inputs(1)
    notes = {"format_version": tracing.FORMAT_VERSION, "inputs": list(blanks), "outputs": step.output_names}
    notes["agents"] = [str(agent) for agent in agents if agent is not None]
    with tracing.exporting():
        program = tracing.program_of(step)
        for node in program.graph.nodes:  # the rest holds stack traces, with this machine's paths
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        torch.export.save(program, content, extra_files={_NOTES: json.dumps(notes)})
        content.seek(0)
        loaded = torch.export.load(content).module()

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = loaded(*map(torch.from_numpy, inputs.values()))
        return {name: output.numpy() for name, output in zip(step.output_names, outputs, strict=True)}

    tracing.check(step, run, "The exported program")
    files.replace(path, lambda file: file.write(content.getvalue()))
    return [
        f"{direction:<4}{name}: {array.dtype} [{', '.join(map(str, ['batch', *array.shape[1:]]))}]"
        for direction, arrays in (("in", blanks), ("out", run(blanks)))
        for name, array in arrays.items()
    ]
