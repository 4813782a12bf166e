"""Two GPUs for a machine that has none.

All memory is the host's, with a label that says where it pretends to be. Whatever CUDA would refuse raises, and a
graph replays its operators on the memory that it saw. Kernels, cuDNN, Triton, autocast and asynchrony are not modelled.
"""

import contextlib
import gc
import itertools
import weakref
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rltrain.accelerate import cuda_graph
from rltrain.accelerate.watching import unwatched

aten = torch.ops.aten
HOST, PINNED = "host", "pinned"
ANYWHERE = "anywhere"  # made inside C++, where the device that was asked for cannot be seen
_COPIES = (aten.copy_.default, aten._foreach_copy_.default)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_STREAMS = 32


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _place(tensor):
    """A GPU's number, or one of the words above."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor.untyped_storage(), "place", HOST)


def _put(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


@contextlib.contextmanager
@unwatched
def _bare():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class Machine:
    def __init__(self):
        self.current, self.capturing, self.stuck = 0, None, False
        self.seeds = [torch.Generator().manual_seed(np.random.default_rng().integers(2**31).item()) for _ in range(2)]
        self.graphs, self.captures, self.stream_numbers = weakref.WeakSet(), 0, itertools.count()
        self.used = set()
        """The GPUs that have held a tensor."""
        self.complaints = []
        """What real CUDA would get wrong without a word."""
        self.uncapturable = set()
        """Operators that are to fail in a capture."""

    def number(self, device):
        """Of a GPU, and `HOST` for anything else."""
        if isinstance(device, int):
            return device
        if device is None or torch.device(device).type != "cuda":
            return HOST
        return self.current if torch.device(device).index is None else torch.device(device).index

    def generator(self, device="cuda"):
        return self.seeds[self.number(device)]

    def run(self, func, args, kwargs, place):
        """An operator, which on a GPU draws from that GPU's generator."""
        if torch.Tag.nondeterministic_seeded not in func.tags or not isinstance(place, int):
            return func(*args, **kwargs)
        if self.stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        host = torch.get_rng_state()
        torch.set_rng_state(self.seeds[place].get_state())
        try:
            return func(*args, **kwargs)
        finally:
            if self.capturing is None:
                self.seeds[place].set_state(torch.get_rng_state())
            torch.set_rng_state(host)

    def move(self, tensor, place):
        with torch._C.DisableTorchFunction():
            if _place(tensor) == place or (place == HOST and _place(tensor) in (PINNED, ANYWHERE)):
                return tensor
            self.used |= {place} - {HOST}
            with _bare():
                target = _put(torch.empty_like(tensor), place)
            return target.copy_(tensor)


class _Rules(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func, args, kwargs):
        graph, given = self.machine.capturing, _tensors((args, kwargs))
        gpus = {place for place in map(_place, given) if isinstance(place, int)}
        on_host = [tensor for tensor in given if _place(tensor) in (HOST, PINNED)]
        place = min(gpus) if gpus else HOST if on_host else ANYWHERE
        if gpus and func is not aten.set_.source_Storage:
            self._check(func, given, gpus, on_host)
        if graph is not None and func._schema.is_mutable:
            graph.overwritten += [(tensor, tensor.clone()) for tensor in _tensors(args[0])]
        result = self.machine.run(func, args, kwargs, place)
        known = {tensor.untyped_storage()._cdata for tensor in given}
        made = [
            (i, _put(tensor, place))
            for i, tensor in enumerate(_tensors(result))
            if tensor.untyped_storage()._cdata not in known
        ]
        if graph is not None and place != HOST and (made or func._schema.is_mutable):
            graph.operators.append((func, args, kwargs, place, made))
        return result

    def _check(self, func, given, gpus, on_host):
        capturing = self.machine.capturing is not None
        indexes = func.overloadpacket.__name__ in _TAKE_HOST_INDICES and _place(given[0]) in gpus
        scalars = torch.Tag.pointwise in func.tags and all(tensor.ndim == 0 for tensor in on_host)
        scalars &= not func._schema.is_mutable or _place(given[0]) in gpus
        if func not in _COPIES and (len(gpus) > 1 or (on_host and not (indexes or scalars))):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
        if not capturing:
            return
        if on_host and scalars:
            self.machine.complaints.append(f"{func} froze a scalar of the host in a graph")
        elif any(_place(tensor) == HOST for tensor in on_host):
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture.")
        waits = torch.Tag.data_dependent_output in func.tags or func in (
            aten.nonzero.default,
            aten.masked_select.default,
        )
        if waits or func in self.machine.uncapturable:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing, in {func}.")


class _Labels(TorchFunctionMode):
    """What Python sees of a tensor's device, and how it asks for one."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, machine = dict(kwargs or {}), self.machine
        place = _place(args[0]) if args and type(args[0]) in (Tensor, torch.nn.Parameter) else HOST
        if isinstance(place, int):
            if func == Tensor.device.__get__:
                return torch.device("cuda", place)
            if func == Tensor.is_cuda.__get__:
                return True
            if func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first.")
            if func is Tensor.numpy:
                return machine.move(args[0].detach(), HOST).numpy()
            if func is Tensor.__setitem__ and isinstance(args[1], np.ndarray) and args[1].dtype == bool:
                # Torch fills by a mask only where that is on the same device, as it seems to be here.
                return func(args[0], args[1].nonzero(), args[2])
            if func is Tensor.__deepcopy__:
                return _put(func(*args, **kwargs), place)
        if func in (Tensor.cpu, Tensor.cuda):
            return machine.move(args[0], HOST if func is Tensor.cpu else machine.current)
        if func is Tensor.to:
            named = [item for item in (*args[1:], kwargs.pop("device", None)) if isinstance(item, str | torch.device)]
            result = args[0].to("cpu", *(item for item in args[1:] if isinstance(item, torch.dtype)), **kwargs)
            return machine.move(result, machine.number(named[0])) if named else func(*args, **kwargs)
        # A record names the device that its operators were really run on, so it leaves their labels to `_Rules`.
        if func in _device._device_constructors() or (
            "device" in kwargs and not isinstance(func, torch._ops.OpOverload)
        ):
            return self._make(func, args, kwargs)
        return func(*args, **kwargs)

    def _make(self, func, args, kwargs):
        asked, pinned = kwargs.get("device") or _device.CURRENT_DEVICE, kwargs.pop("pin_memory", False)
        if asked is not None and torch.device(asked).type == "meta":
            return func(*args, **kwargs)
        place = self.machine.number(asked)
        self.machine.used |= {place} - {HOST}
        if func in (torch.as_tensor, torch.tensor, torch.asarray) and isinstance(args[0], Tensor):
            result = func(*args, **kwargs | {"device": "cpu"})
            return result if asked is None else self.machine.move(result, place)
        if func in (torch.as_tensor, torch.tensor, torch.asarray) and place != HOST:
            if self.machine.capturing is not None:
                raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture.")
            with _bare():
                copied = _put(func(*args, **kwargs | {"device": "cpu"}).clone(), place)
            return aten.lift_fresh(copied)
        return _put(func(*args, **kwargs | {"device": "cpu"}), PINNED if pinned else place)


def _cuda(machine):
    """The members of `torch.cuda`."""

    class Stream:
        def __init__(self, device="cuda", *, number=None):
            self.device = machine.number(device)
            self.number = next(machine.stream_numbers) % _STREAMS if number is None else number

        def wait_stream(self, other):
            pass

    class Event:
        def record(self, stream=None):
            if (machine.current if stream is None else stream.device) not in machine.used:
                machine.complaints.append("an event was recorded on another GPU than the work that it waits for")

        def synchronize(self):
            pass

    class Graph:
        def __init__(self):
            self.operators, self.overwritten, self.stream, self.has_workspace = [], [], None, True
            machine.graphs.add(self)

        def replay(self):
            if not self.has_workspace:
                raise RuntimeError("CUDA error: an illegal memory access was encountered (pytorch#193402).")
            with _bare():
                for func, args, kwargs, place, made in self.operators:
                    results = _tensors(machine.run(func, args, kwargs, place))
                    for i, tensor in made:
                        tensor.copy_(results[i])

        def __del__(self):
            if machine.capturing is not None:
                machine.complaints.append("a graph was destroyed during a capture (pytorch#161037)")
            for other in list(machine.graphs):
                other.has_workspace &= self.stream is None or other.stream != self.stream

    @contextlib.contextmanager
    def capture(graph, stream):
        machine.capturing, graph.stream = graph, (stream.device, stream.number)
        machine.captures, machine.stuck = machine.captures + 1, False
        try:
            if gc.isenabled():
                gc.collect()  # it may come at any time
            yield
        except Exception:
            machine.stuck = True  # pytorch#171263
            raise
        finally:
            machine.capturing = None
            with _bare():  # a capture runs nothing
                while graph.overwritten:
                    Tensor.copy_(*graph.overwritten.pop())

    @contextlib.contextmanager
    def device(which):
        before, machine.current = machine.current, machine.number(which)
        try:
            yield
        finally:
            machine.current = before

    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda **_: True,
        "device_count": lambda: len(machine.seeds),
        "device": device,
        "Stream": Stream,
        "stream": contextlib.nullcontext,
        "current_stream": lambda device="cuda": Stream(device, number="default"),
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": capture,
        "manual_seed": lambda seed: machine.generator().manual_seed(seed),
        "get_rng_state": lambda device="cuda": _put(machine.generator(device).get_state(), HOST),
        "set_rng_state": lambda state, device="cuda": machine.generator(device).set_state(state),
    }


@contextlib.contextmanager
def installed():
    machine = Machine()
    with (
        mock.patch.multiple(torch.cuda, **_cuda(machine)),
        mock.patch.multiple(cuda_graph, _compile=lambda run, inputs: run, _graphs=[], _in_use=weakref.WeakSet()),
        mock.patch.object(torch.accelerator, "is_available", lambda: False),  # its callers go straight to the driver
        mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None),
        _Labels(machine),
        _Rules(machine),
    ):
        cuda_graph._stream.cache_clear()
        try:
            yield machine
        finally:
            cuda_graph._stream.cache_clear()
    assert not machine.complaints, machine.complaints
