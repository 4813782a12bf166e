"""Values as Python, NumPy and PyTorch print them."""

import ast
import re
from typing import Any

_KEYWORD = re.compile(r""",\s*(?:dtype|device|grad_fn|requires_grad|shape|size)=(?:\([^()]*\)|[^,()]*)""")
_CALL = r"(?:(?:np|numpy|torch|jnp)\.)?(?:[aA]rray|tensor|u?int[0-9]*|float[0-9]*|bool_?)"
_WRAPPED = re.compile(rf"\b{_CALL}\(([^()]*)\)")
_TRUTH = re.compile(r"\b(?:np|numpy)\.(True|False)_")
_ENTRY = re.compile(r"[^\s,\[\]()]+")


def bare(text: str) -> str:
    """`np.float32(0.5)` as `0.5`, and `tensor([1., 2.], device='cuda:0')` as `[1., 2.]`."""
    return _TRUTH.sub(r"\1", _WRAPPED.sub(r"\1", _KEYWORD.sub("", text))).strip()


def is_sequence(text: str) -> bool:
    """Of a bare value. A lone number in round brackets is no tuple, and may be an accountant's negative."""
    return text.startswith("[") or (text.startswith("(") and "," in text)


def entries(text: str) -> list[str]:
    """Of a bare sequence, at every depth. There are none if it is cut off."""
    return _ENTRY.findall(text) if text.endswith(("]", ")")) else []


def mapping(text: str) -> Any:
    """Of a bare dict, or `None` if it holds anything but literals."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
