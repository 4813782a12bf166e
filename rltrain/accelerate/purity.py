"""Which objects hold only state that Python can see, and which functions depend on their arguments alone."""

import collections
import functools
import operator
import re
import types
import typing
from typing import Any

import numpy as np
import torch

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), np.number, np.bool_, np.str_)
CONSTANTS = (
    *ATOMS,
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.dtype, np.ufunc),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, operator.itemgetter, types.UnionType, types.GenericAlias),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(NotImplemented), type(np.s_), re.Pattern),
)
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
NATIVE_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType),
    *(types.ClassMethodDescriptorType, type(np.sum)),
)

_TRANSPARENT = {
    *(object, typing.Generic, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict, torch.Size),
    *CONTAINERS,
    *ATOMS,
}
_PURE_PACKAGES = {
    *("torch", "numpy", "builtins", "math", "cmath", "operator", "itertools", "functools", "collections"),
    *("bisect", "heapq", "abc", "typing", "types", "warnings", "contextlib", "enum"),
}
_LIBRARIES = {"rltrain", *_PURE_PACKAGES} - {"collections", "enum"}  # these two keep their users' values
# Those of their names that touch files, the clock, a generator or a setting, or look things up unseen.
_IMPURE = re.compile(
    r"print|open|input|id|eval|exec|globals|locals|dir|breakpoint|__import__|(get|set|has|del)attr|vars|attrgetter|"
    r"methodcaller|__(getattribute|reduce|reduce_ex|getstate)__|load|loadtxt|save|savez\w*|savetxt|genfromtxt|"
    r"from_?file|tofile|memmap|datetime64|\w*seed\w*|\w+_rng_state\w*|set_default\w+|set_num\w+|fork_rng|Generator"
)


def package_of(module: str | None) -> str:
    return (module or "builtins").partition(".")[0].lstrip("_")


def is_library(module: str | None) -> bool:
    """Whether a module's globals and classes are taken to stay as they are."""
    return package_of(module) in _LIBRARIES


def is_pure(function: Any) -> bool:
    """Of a function or class whose code is not followed."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or (owner if isinstance(owner, type) else type(owner)).__module__
    banned = _IMPURE.fullmatch(getattr(function, "__name__", "")) or module.startswith("numpy.random")
    return package_of(module) in _PURE_PACKAGES and not banned


@functools.lru_cache(maxsize=1024)
def native_bases(cls: Any) -> list[type]:
    """Those written in C that may keep state of their own."""

    def is_native(base: type) -> bool:
        own = [value for value in vars(base).values() if isinstance(value, NATIVE_FUNCTIONS)]
        return any(getattr(value, "__objclass__", getattr(value, "__self__", None)) is base for value in own)

    return [base for base in cls.__mro__ if base not in _TRANSPARENT and is_native(base)]
