"""Files of tensors and arrays. They carry a format version, and opening one runs no code from it."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rltrain.errors import UserError
from rltrain.persistence.files import replace

_ARRAY = "__ndarray__"


class DamagedFileError(UserError):
    pass


def save(path: Path, state: Mapping[str, Any], *, version: int) -> None:
    def write(file: IO[bytes]) -> None:
        try:
            torch.save({"format_version": version, **_encode(state)}, file)
        except RuntimeError as error:
            # torch follows a failed write, such as on a full disk, with a puzzling error of its own.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    replace(path, write)


def load(path: Path, *, version: int) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch writes checksums, but does not read them
                raise zipfile.BadZipFile
        state = torch.load(path, map_location="cpu", weights_only=True)
        found = state["format_version"]
    except (
        RuntimeError,
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        pickle.PickleError,
        zipfile.BadZipFile,
    ):
        raise DamagedFileError(f"{path} is missing or damaged, or rltrain did not write it.") from None
    if found > version:
        raise UserError(f"{path} has format version {found}, and this rltrain reads up to {version}. Upgrade rltrain.")
    return _decode(state)


def _encode(value: Any) -> Any:
    """Only what torch's restricted loader accepts: NumPy values become tensors of their bytes."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype == object:
            data = _encode(array.ravel().tolist())
        else:
            data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        return {_ARRAY: data, "dtype": array.dtype.str, "shape": array.shape, "scalar": isinstance(value, np.generic)}
    if isinstance(value, Mapping):
        return {key.item() if isinstance(key, np.generic) else key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_encode, value))
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)  # a view would bring along all the memory that it shares
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"A state_dict holds a {type(value).__name__}. Use dicts, lists, arrays, tensors and plain values.")


def _decode(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        data, dtype = _decode(value[_ARRAY]), np.dtype(value["dtype"])
        array = (
            np.fromiter(data, object, len(data)) if dtype == np.dtype(object) else np.frombuffer(data.numpy(), dtype)
        )
        return array[0] if value["scalar"] else array.reshape(value["shape"])
    if isinstance(value, dict):
        return {key: _decode(item) for key, item in value.items()}
    return type(value)(map(_decode, value)) if isinstance(value, list | tuple) else value
