"""Builds the API reference from the docstrings, with pdoc: `python docs/reference.py FOLDER`."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import pdoc

PUBLIC = re.findall(r"^## `([\w.]+)`$", Path(__file__).with_name("api.md").read_text(), re.M)


def documented(name: str) -> pdoc.doc.Module:
    """By itself, pdoc misses names that load on first use, and the docstrings of constants from other modules."""
    module = importlib.import_module(name)
    vars(module).update({public: getattr(module, public) for public in module.__all__})
    page = pdoc.doc.Module.from_name(name)
    homes = [home for path, home in sys.modules.items() if path.startswith("rltrain.")]
    for constant in page.variables:
        holders = [home for home in homes if vars(home).get(constant.name) is vars(module)[constant.name]]
        texts = (pdoc.doc_ast.walk_tree(home).var_docstrings.get(constant.name) for home in holders)
        constant.docstring = next(filter(None, texts), "")
    return page


def inner_modules(page: pdoc.doc.Module) -> dict[str, pdoc.doc.Module]:
    """The public names that are modules, which get pages of their own."""
    modules = {name: value for name in page.obj.__all__ if inspect.ismodule(value := getattr(page.obj, name))}
    return {name: pdoc.doc.Module.from_name(module.__name__) for name, module in modules.items()}


if __name__ == "__main__":
    inner = [module.fullname for name in PUBLIC for module in inner_modules(documented(name)).values()]
    pdoc.pdoc(*PUBLIC, *inner, output_directory=Path(sys.argv[1]))  # which reuses what `documented` has read
