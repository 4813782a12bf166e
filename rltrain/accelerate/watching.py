"""Watches a call, instruction by instruction, for the Python values that it reads and writes."""

import builtins
import functools
import gc
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.accelerate import purity
from rltrain.accelerate.guards import MISSING, Site
from rltrain.accelerate.reaching import Reach
from rltrain.accelerate.reads import Read, reads_of

_REFLECTION = ("getattr", "setattr", "hasattr", "delattr", "vars")
_MODULE_PLUMBING = {"_wrapped_call_impl", "_call_impl", "inner", "__getattr__", "__setattr__"}
# They read nothing by name that outlasts a call.
_PLAIN_MODULES = {"rltrain.trees", *(f"rltrain.accelerate.{name}" for name in ("recording", "loops", "pooling"))}
# Nor does anything that these call.
_SILENT_MODULES = ("importlib", "rltrain.accelerate.programs")
_STATELESS = (Tensor, type, types.ModuleType, functools.cached_property, *purity.CONSTANTS)
_unwatched: set[types.CodeType] = set()


def unwatched[Function: Callable[..., Any]](function: Function) -> Function:
    """For bookkeeping that needs doing only when a record is taken."""
    _unwatched.add(function.__code__)
    return function


def resting(layers: Sequence[nn.Module]) -> None:
    """Declares that these layers are in eval mode before and after every call, so that their mode needs no guard."""


def _handles_a_signal(frame: types.FrameType) -> bool:
    """A handler is given the frame that it has interrupted."""
    given = [item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value])]
    return any(item is frame.f_back for item in given)


class Watch:
    """A context manager for one call of `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._reach = Reach()
        self.guards = self._reach.guards
        self._site = Site("torch's settings", __file__, 0, False)
        self._reach.use(function, self._site)
        self._modes = torch.overrides._get_current_function_mode_stack()
        self._skipped: set[types.FrameType] = set()
        self._entered: set[types.CodeType] = set()
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._mute: types.FrameType | None = None

    def __enter__(self) -> None:
        self._earlier, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # other objects' finalizers would count as part of the call
        sys.settrace(self._on_call)

    @unwatched
    def __exit__(self, *_: object) -> None:
        sys.settrace(self._earlier)
        if self._collects:
            gc.enable()
        for names, name in self._shadowed:
            del names[name]
        self._skipped.clear()

    def refusal(self, reached: Sequence[Tensor]) -> str | None:
        """Why no guards can stand for this call, if none can. `reached` is the memory that its record has captured."""
        captured = {memory.untyped_storage()._cdata for memory in reached}
        unexplained = set(captured)
        for tensor, site in self._reach.tensors.values():
            site = site._replace(by_plugin=False)
            if tensor.layout == torch.strided and tensor.untyped_storage()._cdata in captured:
                unexplained.discard(tensor.untyped_storage()._cdata)
                self.guards.add((id(tensor), 0), site, "{0}() == {1}", tensor.data_ptr, tensor.data_ptr())
            if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
                site = site._replace(name=f"{site.name}.requires_grad")
                self.guards.value((id(tensor), 1), site, "{1}.requires_grad", [tensor], tensor.requires_grad)
            if tensor.requires_grad and not tensor._backward_hooks:
                self._reach.hookless.weights.append(tensor)
        self.guards.add("hooks", self._site._replace(name="a hook"), "{0}", self._reach.hookless)
        self.guards.value("dtype", self._site, "{1}()", [torch.get_default_dtype], torch.get_default_dtype())
        self.guards.add("autocast", self._site, "not {0}()", torch._C._is_any_autocast_enabled)
        if torch._C._is_any_autocast_enabled():
            return "it is called under torch.autocast. Pass precision=bf16, or move that inside the loss."
        if unexplained and not self._reach.refusal:
            return "it reads a tensor by a way that cannot be followed. Keep that tensor in a buffer."
        return self._reach.refusal

    def says_of(self, memory: Tensor, what: str) -> str:
        """The words of `Site.says`, for the place that reached this memory."""
        address = memory.untyped_storage()._cdata
        sites = (site for tensor, site in self._reach.tensors.values() if tensor.untyped_storage()._cdata == address)
        return next(sites, self._site._replace(name="a tensor")).says(what)

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._mute is not None:
            return None
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        frame.f_trace_lines = False
        silent = code.co_name == "__torch_dispatch__" or module.startswith(_SILENT_MODULES) or code in _unwatched
        if silent or (module not in _PLAIN_MODULES and _handles_a_signal(frame)):
            self._mute = frame
            return self._unmute
        if code is resting.__code__:
            self._reach.resting |= set(map(id, frame.f_locals["layers"]))
        if module in _PLAIN_MODULES or module == __name__:
            return None
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        helps = frame.f_back in self._skipped and frame.f_back is not None and frame.f_back.f_globals is frame.f_globals
        if helps or (code.co_name == "__torch_function__" and any(first is mode for mode in self._modes)):
            self._skipped.add(frame)  # a mode that was on before the call, and treats eager and recorded code alike
            return None
        by_plugin = not purity.is_library(module) and self._is_plugin_code(frame)
        site = Site(code.co_name, code.co_filename, code.co_firstlineno, by_plugin)
        if module == "torch.nn.modules.module" and code.co_name in _MODULE_PLUMBING:
            if code.co_name == "_call_impl" and self._reach.lasts(first):
                self._reach.called(first, site)  # type: ignore[arg-type]
            return None
        has_state = self._reach.lasts(first) and not isinstance(first, _STATELESS)  # a layer of torch's, say
        if not (by_plugin or has_state or purity.package_of(module) == "rltrain"):
            return None
        if by_plugin:
            self._enter_plugin_code(frame, first, site)
        reads = reads_of(code, code.co_filename)

        def on_instruction(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "opcode" and frame.f_lasti in reads:
                for read in reads[frame.f_lasti]:
                    self._on_read(frame, read, by_plugin)
            return on_instruction

        frame.f_trace = on_instruction  # the next line has no effect without it
        frame.f_trace_opcodes = True
        return on_instruction

    def _unmute(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._mute = None
        return self._unmute

    def _is_plugin_code(self, frame: types.FrameType) -> bool:
        """The standard library counts as whoever has called it."""
        caller: types.FrameType | None = frame
        while caller and str(caller.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            caller = caller.f_back
        return caller is frame or (caller is not None and caller.f_code in self._entered)

    def _enter_plugin_code(self, frame: types.FrameType, first: Any, site: Site) -> None:
        code, reach = frame.f_code, self._reach
        if code.co_argcount and hasattr(type(first), code.co_name):
            reach.follow(first, [code.co_name], site)  # an operator, say, which no name has led to
        if "__class__" in code.co_freevars and reach.lasts(first):
            reach.use(first, site)  # for what `super()` finds
        if code in self._entered:
            return
        nested = any(code in outer.co_consts for outer in self._entered)
        if code not in reach.functions and not nested and (code.co_freevars or code.co_argcount):
            # It was called from C, as a hook is, or under another name. This search is slow, and rare.
            for function in gc.get_referrers(code):
                if isinstance(function, types.FunctionType):
                    reach.use(function, site)
        self._entered.add(code)
        for name in _REFLECTION:
            if name in code.co_names and name not in frame.f_globals:
                frame.f_globals[name] = self._reflecting(getattr(builtins, name))
                self._shadowed.append((frame.f_globals, name))

    def _reflecting(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        """Stands in for `getattr` and its kin, whose names show only as they run."""

        @unwatched
        def note(caller: types.FrameType, holder: Any, *rest: Any) -> None:
            site = Site(str(rest[0]) if rest else "vars", caller.f_code.co_filename, caller.f_lineno, True)
            if rest:
                self._reach.follow(holder, rest[:1], site, writes=builtin is not builtins.getattr)
            else:
                self._reach.whole(holder, site)

        def stand_in(*arguments: Any) -> Any:
            if not arguments:
                return dict(sys._getframe(1).f_locals)
            if sys.gettrace() == self._on_call and self._mute is None:
                note(sys._getframe(1), *arguments)
            return builtin(*arguments)

        return stand_in

    def _on_read(self, frame: types.FrameType, read: Read, by_plugin: bool) -> None:
        if read.kind == "global" and not by_plugin:
            return
        reach = self._reach
        if read.kind == "local":
            value = frame.f_locals.get(read.name)
            if not (read.steps or reach.lasts(value)) or (type(value) is Tensor and not reach.lasts(value)):
                return
        site = Site(str(read).lstrip("."), frame.f_code.co_filename, read.line, by_plugin)
        try:
            if read.kind == "local":
                reach.follow(value, read.steps, site, writes=read.writes)
            elif read.kind == "global":
                self._on_global(frame, read, site)
            elif read.kind == "computed":
                reach.anywhere(read.steps[0], site, writes=read.writes)
            elif read.kind == "import" and by_plugin:
                for name in [name for name in list(sys.modules) if f".{name}".endswith(f".{read.name}")]:
                    reach.use(sys.modules[name], site)
                reach.use(sys.modules.get(read.name.partition(".")[0] or frame.f_globals["__package__"]), site)
            elif by_plugin:
                reach.refuse(site, "has {}, whose reads cannot be followed")
        except Exception as error:  # it would come out of the watched code, at this line
            reach.refuse(site, f"reads {{}}, which cannot be followed ({type(error).__name__})")

    def _on_global(self, frame: types.FrameType, read: Read, site: Site) -> None:
        if any(names is frame.f_globals and name == read.name for names, name in self._shadowed):
            return
        if read.name in frame.f_globals or read.writes:
            value = self.guards.entry(frame.f_globals, read.name, site)
        else:
            value = frame.f_builtins.get(read.name, MISSING)
        self._reach.follow(self._reach.keep(value), read.steps, site, writes=read.writes)
