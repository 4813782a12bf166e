"""Finding and calling what the user names in `env.id` and `env.wrappers`."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rltrain import UserError, import_module, import_object
from rltrain.errors import unknown
from rltrain_plugins.envs.coercion import as_meant, signature

_MOST_ENVS = 2**16


def find(reference: str, registered: Callable[[], Mapping[str, Any]]) -> Any:
    """The class or factory that a reference names, or its entry among the `registered`, read after any import."""
    source, _, name = reference.rpartition(":")
    if source:
        module = import_module(source)
        if name.isidentifier() and (hasattr(module, name) or not any(key.startswith(name) for key in registered())):
            return import_object(reference)
    elif name.endswith(".py"):
        raise UserError(f"env.id names a file. Add the class or factory in it: env.id={name}:MyEnv")

    def versions() -> list[Any]:
        return [spec for key, spec in registered().items() if name in (key, re.sub(r"-v\d+$", "", key))]

    register = getattr(module, "register_envs", None) if source else None
    if register and not versions() and not signature(register).parameters:
        register()  # as MinAtar wants
    if not versions():
        hint = "For an env of another package, write module:Name-v0."
        own = f"Importing {source} did not register it. Name its class, as {source}:MyEnv, or a file that registers it."
        raise unknown("env.id", name, registered(), hint=own if source else hint)
    return max(versions(), key=lambda spec: spec.version or 0)


def make_many(make: Callable[[], Any], count: int) -> list[Any]:
    if count > _MOST_ENVS:
        raise UserError(
            f"{count:,} envs are too many: the limit is {_MOST_ENVS:,} in one process, unless the env has a vector "
            "version. Lower runner.num_envs or eval.num_envs."
        )
    return [make() for _ in range(count)]


def check_kwargs(function: Callable[..., Any], names: Iterable[str], what: str) -> None:
    parameters = signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in (name for name in names if name not in parameters):
            raise unknown(f"{what} argument", name, parameters)


def wrapper(entry: Any, default_module: str) -> Callable[[Any], Any]:
    entry = {"id": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or "id" not in entry or set(entry) - {"id", "kwargs"}:
        raise UserError(f"An entry of env.wrappers is a name or {{id: Name, kwargs: {{...}}}}, not {entry}.")
    name, kwargs = entry["id"], entry.get("kwargs") or {}
    wrap = import_object(name if ":" in name else f"{default_module}:{name}")
    check_kwargs(wrap, kwargs, name)
    try:
        signature(wrap).bind(None, **kwargs)
    except TypeError as error:
        raise UserError(f"The wrapper {name} is {error}. Write it as {{id: {name}, kwargs: {{...}}}}.") from None
    return functools.partial(wrap, **as_meant(wrap, kwargs))


def call_all(envs: Sequence[Any], method: str, *args: Any, **kwargs: Any) -> list[Any]:
    """Call a method on the outermost layer of each env that has it."""
    results = []
    for env in envs:
        owner = next((layer for layer in layers(env) if hasattr(layer, method)), None)
        if owner is None:
            raise unknown("env method", method, (name for name in dir(env.unwrapped) if name[0] != "_"))
        results.append(getattr(owner, method)(*args, **kwargs))
    return results


def layers(env: Any) -> list[Any]:
    """An env's wrappers, outermost first, and the env itself."""
    inner = None if env is env.unwrapped else vars(env).get("env") or vars(env).get("aec_env")
    return [env] if inner is None else [env, *layers(inner)]
