"""Nothing that was built is trusted before it has repeated an eager call."""

import torch
from torch import Tensor

from rltrain.accelerate.programs import Call, CompileError, interpret
from rltrain.accelerate.recording import Recording
from rltrain.support.seeding import set_torch_state, torch_state
from rltrain.trees import leaves

_OF_THE_CHANGE, _OF_THE_VALUE = 1e-3, 1e-6
_NUDGES, _MARGIN = 4, 4.0


class Check:
    """Make it right after the call that was recorded."""

    def __init__(self, recording: Recording, arguments: list[Tensor]) -> None:
        self._recording, self._arguments, captured = recording, arguments, recording.program.captured
        self._after = [tensor.detach().clone() for tensor in (*captured, *leaves(recording.result))]
        self._generators = recording.generators and torch_state(recording.program.device)
        self._before = [*recording.before[len(arguments) :], *map(torch.zeros_like, self._after[len(captured) :])]

    def run(self, call: Call, *, exactly: bool = False) -> None:
        """Make the call again with `call`, and raise if anything comes out otherwise."""
        recording = self._recording
        allowed = [
            _OF_THE_CHANGE * _distance(after, start) + _OF_THE_VALUE * _distance(after, after.new_zeros(()))
            for after, start in zip(self._after, self._before, strict=True)
        ]
        errors = self._errors(call)
        if self._generators and not all(
            map(torch.equal, self._generators, torch_state(recording.program.device), strict=True)
        ):
            raise CompileError("it drew other random numbers than eager code.")
        if exactly and any(errors):
            raise CompileError("it rounds otherwise than eager code.")
        if any(error > limit for error, limit in zip(errors, allowed, strict=True)):
            # Rounding alone can tip an argmax, or the sign of a gradient near 0, which Adam then follows.
            sways = zip(*map(self._sway, range(_NUDGES)), strict=True)
            for error, limit, sway, after in zip(errors, allowed, sways, self._after, strict=True):
                if error > limit + _MARGIN * max(sway):
                    raise CompileError(
                        f"its result differs from eager code's by {error:.2g}, in {after.numel()} numbers."
                    )
            self._errors(call)

    def restore(self) -> None:
        """Leave all as the eager call did."""
        for tensor, after in zip(self._recording.program.captured, self._after, strict=False):
            tensor.copy_(after)
        if self._generators:
            set_torch_state(self._generators, self._recording.program.device)

    def _errors(self, call: Call) -> list[float]:
        self._recording.undo()
        call(self._arguments)
        return list(map(_distance, self._recording.program.fixed, self._after, strict=True))

    def _sway(self, seed: int) -> list[float]:
        """How far the eager outcome moves when all that goes in is off by some roundings."""
        recording, generator = self._recording, torch.Generator().manual_seed(seed)
        size = 2**-8 if "float16" in recording.program.source else 2**-17

        def nudged(_: list[Tensor]) -> None:
            for tensor in filter(torch.is_floating_point, recording.memory):
                tensor.mul_(1 + size * torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device))
            interpret(recording.program, [])(recording.memory[: len(self._arguments)])

        return self._errors(nudged)


def _distance(first: Tensor, second: Tensor) -> float:
    """NaN equals NaN, and an infinity itself."""
    first, second = (tensor.double().nan_to_num(1e30, 2e30, -2e30) for tensor in (first, second))
    return torch.linalg.vector_norm(first - second).item()
