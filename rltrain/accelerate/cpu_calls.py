"""Turns the module that Inductor writes into one C++ file of kernels, and a few lines of Python that call them.

Inductor's own C++ wrapper takes twice as long to build as the kernels, and its Python one allocates every buffer and
checks every argument at each call. Here all buffers are laid out once, and a kernel reads a table of addresses.
"""

import ast
import re

import torch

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
_ALIGNMENT = 64  # bytes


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
    once, always = [f"[{', '.join(inputs[arguments:])}] = fixed"], list[str]()
    entries: list[list[str]] = []  # kernels that follow one another are one call
    between: list[str] = []
    places, size = _lay_out(body)
    for node in body:
        value = getattr(node, "value", None)
        if isinstance(node, ast.Delete):
            between += [f"del {name}" for name in map(ast.unparse, node.targets) if name not in (*lasting, *inputs)]
        elif isinstance(node, ast.Expr) and isinstance(value, ast.Call) and _callee(value) in kernels:
            if between or not always:
                entry = f"call{len(entries)}"
                entries.append([])
                once.append(f"{entry} = entry({entry!r})")
                always += [*between, f"if failure := {entry}(table): raise RuntimeError(failure.decode())"]
                between.clear()
            for argument in value.args:
                if (text := ast.unparse(argument)) not in slots:
                    line = f"table[{slots.setdefault(text, len(slots))}] = {text}.data_ptr()"
                    if _lasts(argument, lasting):
                        once.append(line)
                    else:
                        always.insert(-1, line)
            addresses = ", ".join(f"Address{{table[{slots[ast.unparse(argument)]}]}}" for argument in value.args)
            entries[-1].append(f"k{list(kernels).index(_callee(value))}::kernel({addresses})")
        elif isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])) in places:
            lasting.add(name)
            once.append(ast.unparse(node).replace("empty_strided_cpu(", f"placed(memory[{places[name]}], "))
        elif isinstance(node, ast.Assign) and _lasts(node.value, lasting):
            lasting.add(ast.unparse(node.targets[0]))
            once.append(ast.unparse(node))
        else:
            between.append(ast.unparse(node).replace("torch.ops.rltrain.repeat.default(", "repeat("))
    includes = dict.fromkeys(line for source in kernels.values() for line in _INCLUDE.findall(source))
    spaces = [_in_namespace(f"k{number}", source) for number, source in enumerate(kernels.values())]
    call = "\n    ".join(["def call(arguments):", f"[{', '.join(inputs[:arguments])}] = arguments", *always, *between])
    exports = [f"ENTRY call{i}(void** table) {{ TRY({'; '.join(calls)}) }}" for i, calls in enumerate(entries)]
    return (
        "\n".join([HEADER, *includes, _PRELUDE, *spaces, *exports]),
        "\n".join([f"table, memory = (address * {len(slots)})(), torch.UntypedStorage({size})", *once, call]),
    )


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func)


def _lay_out(body: list[ast.stmt]) -> tuple[dict[str, str], int]:
    """A slice of one block for each buffer, and its size. Buffers that are not needed at once share memory."""
    roots: dict[str, set[str]] = {}
    sizes, first, last = dict[str, int](), dict[str, int](), dict[str, int]()
    for i, node in enumerate(node for node in body if not isinstance(node, ast.Delete)):
        used = {root for name in ast.walk(node) if isinstance(name, ast.Name) for root in roots.get(name.id, ())}
        last |= dict.fromkeys(used, i)
        if not isinstance(node, ast.Assign):
            continue
        name = ast.unparse(node.targets[0])
        roots[name] = used if _may_be_a_view(node.value) else set()
        if isinstance(node.value, ast.Call) and _callee(node.value) == "empty_strided_cpu":
            shape, strides, dtype = eval(ast.unparse(ast.Tuple(node.value.args)), {"torch": torch})
            count = 1 + sum(max(0, length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            sizes[name] = -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
            roots[name], first[name], last[name] = {name}, i, i
    starts: dict[str, int] = {}
    for name, size in sizes.items():
        start = 0
        for other in sorted((other for other in starts if last[other] >= first[name]), key=starts.__getitem__):
            if starts[other] < start + size:
                start = max(start, starts[other] + sizes[other])
        starts[name] = start
    ends = {name: starts[name] + sizes[name] for name in sizes}
    return {name: f"{starts[name]}:{ends[name]}" for name in sizes}, max(ends.values(), default=0)


def _may_be_a_view(value: ast.expr) -> bool:
    return not (isinstance(value, ast.Call) and re.search("convolution|_linear_pointwise|rltrain", _callee(value)))


def _lasts(value: ast.expr, lasting: set[str]) -> bool:
    """Whether this is the same memory at every call."""
    if isinstance(value, ast.Call) and _callee(value) == "reinterpret_tensor":
        return _lasts(value.args[0], lasting)
    return isinstance(value, ast.Name) and value.id in lasting


def _in_namespace(name: str, source: str) -> str:
    """Every kernel is named `kernel`."""
    body = _INCLUDE.sub("", source).replace('extern "C"', "").replace("__declspec(dllexport)", "")
    return f"namespace {name} {{ namespace {{\n{body}\n}} }}"
