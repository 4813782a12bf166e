"""A loop over time that is recorded as one step, so that compiling takes no longer for a longer sequence."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.accelerate import recording
from rltrain.accelerate.programs import repeat
from rltrain.accelerate.recording import Recorder, Untraceable

Tensors = Sequence[Tensor]
Step = Callable[..., Tensors]


def scan(step: Step, inputs: Tensor, state: Tensors, weights: Tensors = ()) -> list[Tensor]:
    """`state = step(x, *state, *weights)` for each x of `inputs`, [B, T, ...]. Returns each part's states likewise.

    `step` must change nothing. If it draws random numbers, or reads a tensor that it is not given, it is unrolled.
    """
    recorder = recording.active() if inputs.shape[1] > 2 else None  # an export, which takes one step, cannot ask
    if recorder and not recorder.unrolls and _is_plain([inputs, *state, *weights]):
        with contextlib.suppress(Untraceable):
            tapes = _Scan.apply(recorder, step, len(state), inputs.transpose(0, 1), *state, *weights)
            return [tape.transpose(0, 1) for tape in tapes]
    return _unrolled(step, inputs, state, weights, 1)


def _is_plain(tensors: Tensors) -> bool:
    transformed = torch.is_autocast_enabled(tensors[0].device.type) or torch._C._are_functorch_transforms_active()
    return not transformed and all(tensor.is_floating_point() for tensor in tensors)


def _unrolled(step: Step, inputs: Tensor, state: Tensors, weights: Tensors, axis: int) -> list[Tensor]:
    states = []
    for x in inputs.unbind(axis):
        states.append(state := step(x, *state, *weights))
    return [torch.stack(part, axis) for part in zip(*states, strict=True)]


class _Scan(torch.autograd.Function):
    """Each pass is a loop of ticks, which index whole tapes by a counter and so take the same tensors every time.

    The backward tick runs the step again, and autograd differentiates that.
    """

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, step: Step, parts: int, inputs: Tensor, *rest: Tensor) -> Any:
        def tick(read: Tensors, written: Tensors) -> None:
            (inputs, *weights), (time, *tapes) = read, written
            state = step(*(_at(time, tape) for tape in (inputs, *tapes)), *weights)
            time += 1
            for tape, part in zip(tapes, state, strict=True):
                if (part.shape, part.dtype) != (tape.shape[1:], tape.dtype):
                    raise Untraceable
                tape.index_copy_(0, time, part[None])

        tapes = [part.expand(len(inputs) + 1, *part.shape) for part in rest[:parts]]
        time = inputs.new_zeros(1, dtype=torch.int64)
        _, *tapes = _loop(recorder, tick, len(inputs), [inputs, *rest[parts:]], [time, *tapes])
        ctx.recorder, ctx.step, ctx.tapes = recorder, step, tapes
        ctx.save_for_backward(inputs, *rest)
        return tuple(tape[1:].clone() for tape in tapes)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        (inputs, *rest), parts = ctx.saved_tensors, len(given)

        def tick(read: Tensors, written: Tensors) -> None:
            given, tapes, weights = read[:parts], read[parts : 2 * parts + 1], read[2 * parts + 1 :]
            time, to_inputs, *sums = written
            time -= 1
            later = [_at(time, tape) + carried for tape, carried in zip(given, sums, strict=False)]
            to_x, *gradients = _gradients(ctx.step, [*(_at(time, tape) for tape in tapes), *weights], later)
            to_inputs.index_copy_(0, time, to_x[None])
            for i, (total, gradient) in enumerate(zip(sums, gradients, strict=True)):
                total.copy_(gradient if i < parts else total + gradient)

        def whole(inputs: Tensor, *rest: Tensor) -> list[Tensor]:
            return _unrolled(ctx.step, inputs, rest[:parts], rest[parts:], 0)

        if not torch.is_grad_enabled():  # it is on where this gradient is to be differentiated in turn
            time = inputs.new_full((1,), len(inputs), dtype=torch.int64)
            read = [*given, inputs, *ctx.tapes, *rest[parts:]]
            written = [time, *(tensor.new_zeros(tensor.shape) for tensor in (inputs, *rest))]
            with contextlib.suppress(Untraceable):
                return None, None, None, *_loop(ctx.recorder, tick, len(inputs), read, written)[1:]
        return None, None, None, *_gradients(whole, [inputs, *rest], given)


def _at(time: Tensor, tape: Tensor) -> Tensor:
    return tape.index_select(0, time)[0]


def _gradients(function: Step, sources: Tensors, given: Tensors) -> Tensors:
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        sources = [x.view_as(x) if nested and x.requires_grad else x.detach().requires_grad_() for x in sources]
        total = sum((output * weight).sum() for output, weight in zip(function(*sources), given, strict=True))
    return torch.autograd.grad(torch.as_tensor(total), sources, create_graph=nested, materialize_grads=True)


def _loop(
    recorder: Recorder, tick: Callable[[Tensors, Tensors], None], times: int, read: list[Tensor], written: list[Tensor]
) -> list[Tensor]:
    def call(*tensors: Tensor) -> tuple[()]:
        tick(tensors[: len(read)], tensors[len(read) :])
        return ()

    with recorder.paused():
        tensors = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in (*read, *written)]
        once = recording.observe(call, tuple(tensors), recorder.device)
        once.undo()
        if once.refusal or once.generators or once.program.captured or once.program.loops:
            raise Untraceable
        # The source names the loop's library, and one step may run over tapes of several sizes.
        source = f"# {[(tensor.dtype, *tensor.shape) for tensor in tensors]}\n{once.program.source}"
        results = repeat(source, times, read, written)
    recorder.loops[source] = tensors
    recorder.write(f"repeat({source!r}, {times}, {recorder.named(read)}, {recorder.named(written)})", results)
    return results
