"""What a piece of Python code reads and writes by name, from its bytecode."""

import dis
import functools
from types import CodeType
from typing import Any, Literal, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR",)
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTE_WRITES = ("STORE_ATTR", "DELETE_ATTR")
_OTHER_LOOKUPS = ("LOAD_SUPER_ATTR", "IMPORT_FROM")


class Item(NamedTuple):
    """A step `[key]`. Any other step is an attribute's name."""

    key: Any


class Read(NamedTuple):
    """A name and the steps after it, such as `self.config.sizes[0]`."""

    kind: Literal["local", "global", "import", "computed", "pattern"]
    """`computed` steps start from a value that has no name, such as a call's result."""
    name: str
    steps: tuple[str | Item, ...]
    line: int
    writes: bool = False
    """The last step is assigned to, so its old value is not used."""

    def __str__(self) -> str:
        return self.name + "".join(f"[{step.key!r}]" if isinstance(step, Item) else f".{step}" for step in self.steps)


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType, _file: str) -> dict[int, list[Read]]:
    """By the offset of the instruction before which each can be looked up. Equal code may come from two files."""
    everything = list(dis.get_instructions(code))
    places = [i for i, instruction in enumerate(everything) if instruction.opname != "EXTENDED_ARG"]
    plain = [everything[i] for i in places]
    # A wide instruction is jumped to, and in some versions traced, at its prefix.
    spans = [everything[first + 1 : last + 1] for first, last in zip([-1, *places], places, strict=False)]
    joins = [any(part.is_jump_target for part in span) for span in spans]
    found: dict[int, list[Read]] = {}
    followed = 0

    def steps_from(i: int) -> tuple[tuple[str | Item, ...], bool, int]:
        steps: list[str | Item] = []
        while not joins[i]:
            if plain[i].opname in _ATTRIBUTE_LOADS + _ATTRIBUTE_WRITES:
                steps.append(plain[i].argval)
                if plain[i].opname in _ATTRIBUTE_WRITES:
                    return tuple(steps), True, i + 1
                i += 1
            elif plain[i].opname in _CONSTANT_LOADS and _subscripts(plain[i + 1]) and not joins[i + 1]:
                steps.append(Item(plain[i].argval))
                i += 2
            else:
                break
        return tuple(steps), False, i

    def add(i: int, read: Read) -> None:
        for part in spans[i]:
            found.setdefault(part.offset, []).append(read)

    for i, instruction in enumerate(plain):
        op, value = instruction.opname, instruction.argval
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        if op == "LOAD_GLOBAL" or op == "LOAD_DEREF" or ("LOAD_FAST" in op and "CLEAR" not in op):
            *others, name = value if isinstance(value, tuple) else [value]  # some instructions stand for two
            for other in others if op.startswith("LOAD") else ():
                add(i + 1, Read("local", other, (), line))
            steps, writes, followed = steps_from(i + 1)
            add(i + 1, Read("global" if op == "LOAD_GLOBAL" else "local", name, steps, line, writes))
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            add(i, Read("global", value, (), line, op != "LOAD_NAME"))
        elif op in _ATTRIBUTE_LOADS + _ATTRIBUTE_WRITES + _OTHER_LOOKUPS and i >= followed:
            add(i, Read("computed", "", (value,), line, op in _ATTRIBUTE_WRITES))
        elif op == "IMPORT_NAME":
            add(i + 1, Read("import", value, (), line))
        elif op == "MATCH_CLASS":
            add(i, Read("pattern", "a class pattern", (), line))
    return found


def _subscripts(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
