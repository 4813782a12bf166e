"""Turns the module that Inductor writes into one C++ file of kernels, and a few lines of Python that call them.

Inductor's own C++ wrapper takes twice as long to build as the kernels, and its Python one allocates every buffer and
checks every argument at each call. Here small buffers are made once, and a kernel reads a table of addresses.
"""

import ast
import math
import re

HEADER = """#include <torch/csrc/inductor/cpp_prefix.h>
#include <c10/util/Unroll.h>
#include <string>
"""
_PRELUDE = """
struct Address { void* value; template <class T> operator T*() const { return static_cast<T*>(value); } };
static thread_local std::string failure;
#ifdef _WIN32
#define ENTRY extern "C" __declspec(dllexport) const char*
#else
#define ENTRY extern "C" const char*
#endif
#define TRY(...) try { __VA_ARGS__; return nullptr; } catch (std::exception& e) { return (failure = e.what()).c_str(); }
"""
_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
_LARGEST_KEPT = 4096  # numbers; the allocator hands out larger buffers from memory that is still in the cache


def split(module: str, arguments: int) -> tuple[str, str]:
    """The C++, and Python that defines `call(arguments)`, given the other inputs as `fixed`."""
    tree = ast.parse(module)
    kernels = {
        ast.unparse(node.targets[0]): ast.literal_eval(node.value.args[1])
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and "cpp_pybinding" in _callee(node.value)
    }
    function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "call")
    unpacking, _, *body, returning = function.body
    if ast.unparse(returning) != "return ()":
        raise ValueError(f"Inductor left some writes to its caller: {ast.unparse(returning)}")
    inputs = re.findall(r"arg\w+", ast.unparse(unpacking).partition("=")[0])
    lasting, slots = set(inputs[arguments:]), dict[str, int]()
    once, always, entries = [f"[{', '.join(inputs[arguments:])}] = fixed"], [], list[str]()
    for node in body:
        value = getattr(node, "value", None)
        if isinstance(node, ast.Delete):
            always += [f"del {name}" for name in map(ast.unparse, node.targets) if name not in lasting]
        elif isinstance(node, ast.Expr) and isinstance(value, ast.Call) and _callee(value) in kernels:
            for argument in value.args:
                if (text := ast.unparse(argument)) not in slots:
                    line = f"table[{slots.setdefault(text, len(slots))}] = {text}.data_ptr()"
                    (once if _lasts(argument, lasting) else always).append(line)
            addresses = ", ".join(f"Address{{table[{slots[ast.unparse(argument)]}]}}" for argument in value.args)
            entry, space = f"call{len(entries)}", f"k{list(kernels).index(_callee(value))}"
            entries.append(f"ENTRY {entry}(void** table) {{ TRY({space}::kernel({addresses})) }}")
            once.append(f"{entry} = entry({entry!r})")
            always.append(f"if failure := {entry}(table): raise RuntimeError(failure.decode())")
        elif isinstance(node, ast.Assign) and _lasts(node.value, lasting):
            lasting.add(ast.unparse(node.targets[0]))
            once.append(ast.unparse(node))
        else:
            always.append(ast.unparse(node).replace("torch.ops.rltrain.repeat.default(", "repeat("))
    includes = dict.fromkeys(line for source in kernels.values() for line in _INCLUDE.findall(source))
    spaces = [_in_namespace(f"k{number}", source) for number, source in enumerate(kernels.values())]
    call = "\n    ".join(["def call(arguments):", f"[{', '.join(inputs[:arguments])}] = arguments", *always])
    return (
        "\n".join([HEADER, *includes, _PRELUDE, *spaces, *entries]),
        "\n".join([f"table = (address * {len(slots)})()", *once, call]),
    )


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func)


def _lasts(value: ast.expr, lasting: set[str]) -> bool:
    """Whether this is the same memory at every call."""
    if isinstance(value, ast.Call) and _callee(value) == "empty_strided_cpu":
        return math.prod(ast.literal_eval(value.args[0])) <= _LARGEST_KEPT
    if isinstance(value, ast.Call) and _callee(value) == "reinterpret_tensor":
        return _lasts(value.args[0], lasting)
    return isinstance(value, ast.Name) and value.id in lasting


def _in_namespace(name: str, source: str) -> str:
    """Every kernel is named `kernel`."""
    body = _INCLUDE.sub("", source).replace('extern "C"', "").replace("__declspec(dllexport)", "")
    return f"namespace {name} {{ namespace {{\n{body}\n}} }}"
