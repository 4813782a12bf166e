"""Writes a policy as an ONNX file, after checking that onnxruntime acts as the policy does."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.errors import UserError, require
from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.serving import tracing
from rltrain.serving.graph import NEXT, FlatStep
from rltrain.support import files


def export(module: PolicyModule, path: Path, agents: Sequence[Agent] = ()) -> list[str]:
    """Returns a line for each input and output."""
    require("onnxscript", extra="onnx")
    runtime = require("onnxruntime", extra="onnx")
    files.check_replaceable(path, b"rltrain.format_version")
    step = tracing.step_of(module)
    model = _convert(step)
    _drop_idle_state(model.graph, step)
    require("onnxscript.optimizer", extra="onnx").remove_unused_nodes(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    model.metadata_props["rltrain.format_version"] = str(tracing.FORMAT_VERSION)
    model.metadata_props["rltrain.agents"] = json.dumps([str(agent) for agent in agents if agent is not None])
    content = require("onnx_ir", extra="onnx").to_proto(model).SerializeToString()
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise UserError(f"onnxruntime cannot run this policy, so no file was written. It says: {error}") from error
    names = [[entry.name for entry in entries] for entries in (session.get_inputs(), session.get_outputs())]

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(names[1], session.run(None, {name: inputs[name] for name in names[0]}), strict=True))

    tracing.check(step, run, "onnxruntime")
    files.replace(path, lambda file: file.write(content))
    return [
        f"{direction:<4}{entry.name}: {entry.type} [{', '.join(map(str, entry.shape))}]"
        for direction, entries in (("in", session.get_inputs()), ("out", session.get_outputs()))
        for entry in entries
    ]


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """onnxruntime lacks `Where` for bools and short ints, which is what masks and their history are."""
    op, types = require("onnxscript", extra="onnx").opset18, require("onnx_ir", extra="onnx").DataType
    if chosen.dtype.is_floating_point() or chosen.dtype in (types.INT64, types.INT32, types.UINT8):
        return op.Where(condition, chosen, otherwise)
    wide = op.Where(condition, op.Cast(chosen, to=types.INT64), op.Cast(otherwise, to=types.INT64))
    return op.Cast(wide, to=chosen.dtype)


def _convert(step: FlatStep) -> Any:
    with tracing.exporting():
        converted = torch.onnx.export(
            tracing.program_of(step),
            input_names=list(step.blank_inputs(0)),
            output_names=step.output_names,
            custom_translation_table={torch.ops.aten.where.self: _where},
            opset_version=18,  # that of `_where`; torch's default moves with its version
            verbose=False,
        )
    assert converted is not None
    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = require("onnx_ir", extra="onnx").Shape(["batch", *(value.shape or ())[1:]])
    return converted.model


def _drop_idle_state(graph: Any, step: FlatStep) -> None:
    """Keep only the state that some later action depends on. A critic's memory goes, and the critic with it."""
    outputs = {value.name: value for value in graph.outputs}
    needed, pending = set(), [outputs[name] for name in step.actions]
    while pending:
        value = pending.pop()
        if value is not None and value not in needed:
            needed.add(value)
            if value.is_graph_input() and value.name in step.states:
                pending.append(outputs[NEXT + value.name])
            elif node := value.producer():
                pending += node.inputs
    for value in [value for value in graph.inputs if value not in needed and value.name in step.states]:
        graph.inputs.remove(value)
        graph.outputs.remove(outputs[NEXT + value.name])
