"""Writes a policy as an ONNX file, after checking that onnxruntime acts as the policy does."""

import contextlib
import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.errors import UserError, require
from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.serving.graph import NEXT, FlatStep
from rltrain.support import files
from rltrain.trees import tree_map

FORMAT_VERSION = 1
"""Of the names and meaning of the inputs and outputs."""


def export(module: PolicyModule, path: Path, agents: Sequence[Agent] = ()) -> Any:
    """Returns the `onnxruntime.InferenceSession` that it checked."""
    require("onnxscript", extra="onnx")
    runtime = require("onnxruntime", extra="onnx")
    files.check_replaceable(path, b"rltrain.format_version")
    _make_traceable(module)
    step = FlatStep(module).eval()
    model = _convert(step)
    _drop_idle_state(model.graph, step)
    require("onnxscript.optimizer", extra="onnx").remove_unused_nodes(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    model.metadata_props["rltrain.format_version"] = str(FORMAT_VERSION)
    model.metadata_props["rltrain.agents"] = json.dumps([str(agent) for agent in agents if agent is not None])
    content = require("onnx_ir", extra="onnx").to_proto(model).SerializeToString()
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise UserError(f"onnxruntime cannot run this policy, so no file was written. It says: {error}") from error
    _check(session, step)
    files.replace(path, lambda file: file.write(content))
    return session


def _make_traceable(module: PolicyModule) -> None:
    for attributes in map(vars, module.modules()):
        # Tracing takes a NumPy scalar, such as a space's `n`, for a tensor whose value is unknown.
        attributes |= {name: value.item() for name, value in attributes.items() if isinstance(value, np.generic)}
        if "bf16" in attributes:
            attributes["bf16"] = False  # onnxruntime has no bfloat16 products on a CPU


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """onnxruntime lacks `Where` for bools and short ints, which is what masks and their history are."""
    op, types = require("onnxscript", extra="onnx").opset18, require("onnx_ir", extra="onnx").DataType
    if chosen.dtype.is_floating_point() or chosen.dtype in (types.INT64, types.INT32, types.UINT8):
        return op.Where(condition, chosen, otherwise)
    wide = op.Where(condition, op.Cast(chosen, to=types.INT64), op.Cast(otherwise, to=types.INT64))
    return op.Cast(wide, to=chosen.dtype)


def _convert(step: FlatStep) -> Any:
    inputs = step.blank_inputs(3)  # torch takes a size of 0 or 1 for a constant
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    any_batch = (tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),)
    with _quiet(), torch.no_grad():
        try:
            # Only strict tracing follows `len(batch)` without fixing the batch size.
            program = torch.export.export(step, tensors, dynamic_shapes=any_batch, strict=True)
            converted = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=step.output_names,
                custom_translation_table={torch.ops.aten.where.self: _where},
                opset_version=18,  # that of `_where`; torch's default moves with its version
                verbose=False,
            )
        except RuntimeError as error:
            raise UserError(
                "torch cannot export this policy. Its connectors and model must be tensor code that neither branches "
                f"on values nor fixes the batch size. torch says:\n{error}"
            ) from error
    assert converted is not None
    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = require("onnx_ir", extra="onnx").Shape(["batch", *(value.shape or ())[1:]])
    return converted.model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecated calls, and of torchvision's absence."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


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


def _check(session: Any, step: FlatStep) -> None:
    """A few steps of random observations, at batch sizes other than the traced one."""
    space = copy.deepcopy(step.module.spaces.observation)
    space.seed(0)
    for rows in (1, 5):
        inputs = step.blank_inputs(rows)
        for _ in range(3):
            obs = tree_map(lambda *samples: _tame(np.stack(samples)), *(space.sample() for _ in range(rows)))
            inputs |= step.observation_inputs(obs)
            with torch.no_grad():
                tensors = step(*map(torch.from_numpy, inputs.values()))
            expected = {name: tensor.numpy() for name, tensor in zip(step.output_names, tensors, strict=True)}
            results = session.run(None, {entry.name: inputs[entry.name] for entry in session.get_inputs()})
            for entry, result in zip(session.get_outputs(), results, strict=True):
                wanted = expected[entry.name]
                if result.shape != wanted.shape or not np.allclose(result, wanted, rtol=1e-3, atol=1e-3):
                    raise UserError(
                        f"onnxruntime and the policy disagree on {entry.name}, so no file was written. Check that the "
                        "model and the connectors draw no random numbers, and change no attribute, while they act."
                    )
            inputs |= {name: expected[NEXT + name] for name in step.states}


def _tame(samples: np.ndarray) -> np.ndarray:
    """Bounds such as the largest float stand for none, and a sample from between them would overflow."""
    return np.where(np.abs(samples) > 1e6, 1, samples) if samples.dtype.kind == "f" else samples
