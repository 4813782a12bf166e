"""Values as Python, NumPy, PyTorch, JAX and TensorFlow print them."""

import ast
import re
from typing import Any

_CALL = r"(?:(?:np|numpy|torch|jnp|tf)\.)?(?:[aA]rray|[tT]ensor|u?int[0-9]*|float[0-9]*|bool_?)"
_KEYWORDS = r"(?:,\s*\w+=(?:\([^()]*\)|[^,()]*))*"
_WRAPPED = re.compile(rf"\b{_CALL}\(([^()=]*){_KEYWORDS}\)")
_TRUTH = re.compile(r"\b(?:np|numpy)\.(True|False)_")
_CONTAINER = re.compile(rf"(deque|OrderedDict)\((.*[\]}}]){_KEYWORDS}\)", re.DOTALL)
_NAMED_TUPLE = re.compile(r"\w+\((\w+=.*)\)", re.DOTALL)
_FIELD = re.compile(r"\b\w+=")
_ENTRY = re.compile(r"[^\s,\[\]()]+")


def bare(text: str) -> str:
    """`np.float32(0.5)` as `0.5`, and `tensor([1., 2.], device='cuda:0')` or `Point(x=1., y=2.)` as `[1., 2.]`."""
    text = _TRUTH.sub(r"\1", _WRAPPED.sub(r"\1", text)).strip()
    if container := _CONTAINER.fullmatch(text):
        pairs = container[1] == "OrderedDict" and mapping(container[2])
        return repr(pairs) if pairs else container[2]
    fields = _NAMED_TUPLE.fullmatch(text)
    return f"[{_FIELD.sub('', fields[1])}]" if fields else text


def is_sequence(text: str) -> bool:
    """Of a bare value. A lone number in round brackets is no tuple, and may be an accountant's negative."""
    return text.startswith("[") or (text.startswith("(") and "," in text)


def entries(text: str) -> list[str]:
    """Of a bare sequence, at every depth. There are none if it is cut off."""
    return _ENTRY.findall(text) if text.endswith(("]", ")")) else []


def mapping(text: str) -> dict[Any, Any] | None:
    """Of a bare dict or list of pairs, or `None` if it holds anything but literals."""
    try:
        return dict(ast.literal_eval(text))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None


def rejoined(cells: list[str]) -> list[str]:
    """Cells that were split at the commas within brackets, since `print` and f-strings do not quote."""
    joined: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth <= 0:
            joined.append([])
        joined[-1].append(cell)
        depth += sum(map(cell.count, "([{")) - sum(map(cell.count, ")]}"))
    return [",".join(parts) for parts in joined]
