"""Files of tensors and arrays. They carry a format version, and opening one runs no code from it.

A file is a zip archive of `format_version`, the `arrays` end to end, and the `tree` around them as MessagePack.
"""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import msgpack  # type: ignore[import-untyped]
import numpy as np
import torch

from rltrain.errors import UserError
from rltrain.support.files import replace

# What MessagePack has no type for becomes a list that starts with one of these.
_TUPLE, _INTEGER, _ARRAY, _SCALAR, _OBJECTS, _TENSOR = (msgpack.ExtType(code, b"") for code in range(6))
_MOST_UNPACKED = 32
_ANY_TEXT = "surrogatepass"  # file names need not be Unicode


class DamagedFileError(UserError):
    pass


def save(path: Path, state: Mapping[str, Any], *, version: int) -> None:
    def write(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("format_version", str(version))
            with archive.open("arrays", "w", force_zip64=True) as arrays:
                tree = msgpack.packb(state, default=_Encoder(arrays), strict_types=True, unicode_errors=_ANY_TEXT)
            archive.writestr("tree", tree)

    replace(path, write)


def load(path: Path, *, version: int) -> dict[str, Any]:
    return load_with_version(path, version=version)[0]


def load_with_version(path: Path, *, version: int) -> tuple[dict[str, Any], int]:
    """`version` is the newest that the caller can read."""
    try:
        with zipfile.ZipFile(path) as archive:  # it checks each member's checksum
            _check_size(path, archive)
            found = int(archive.read("format_version"))
            if found <= version:
                decode, tree = _Decoder(archive.read("arrays")), archive.read("tree")
                state = msgpack.unpackb(tree, list_hook=decode, strict_map_key=False, unicode_errors=_ANY_TEXT)
                return dict(state), found
    except DamagedFileError:
        raise
    except OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile, zlib.error:
        raise DamagedFileError(f"{path} is missing or damaged, or rltrain did not write it.") from None
    raise UserError(f"{path} has format version {found}, and this rltrain reads up to {version}. Upgrade rltrain.")


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """rltrain compresses nothing, but a user may have. zipfile keeps to the stated sizes only for deflate."""
    members = archive.infolist()
    size = sum(member.file_size for member in members)
    bounded = all(member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members)
    if not bounded or size > _MOST_UNPACKED * max(path.stat().st_size, 2**18):
        raise DamagedFileError(
            f"{path} is packed too tightly: the limit is {_MOST_UNPACKED} times its size, by deflate, and it would "
            f"unpack to {size / 1e6:,.0f} MB. If you trust it, zip its contents again without compression."
        )


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy()


class _Encoder:
    def __init__(self, arrays: IO[bytes]) -> None:
        self._arrays, self._written = arrays, 0

    def __call__(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return [_TUPLE, *value]
        if isinstance(value, torch.Tensor):
            data = _bytes(value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))
            return [_TENSOR, str(value.dtype).removeprefix("torch."), list(value.shape), self._write(data)]
        if isinstance(value, np.ndarray) and value.dtype == object:
            return [_OBJECTS, list(value.shape), value.ravel().tolist()]
        if isinstance(value, np.ndarray | np.generic):
            kind = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
            return [kind, value.dtype.str, list(value.shape), self._write(np.ravel(value).view(np.uint8))]
        if isinstance(value, Mapping):
            return dict(value)
        if type(value) is int:  # beyond 64 bits, as in a generator's state
            return [_INTEGER, hex(value)]
        raise TypeError(
            f"A state_dict holds a {type(value).__name__}. Use dicts, lists, arrays, tensors and plain values."
        )

    def _write(self, data: np.ndarray) -> int:
        start = self._written
        self._written += self._arrays.write(data.data)
        return start


class _Decoder:
    def __init__(self, arrays: bytes) -> None:
        self._arrays, self._left = arrays, len(arrays)

    def __call__(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not msgpack.ExtType:
            return items
        kind, *parts = items
        if kind == _TUPLE:
            return tuple(parts)
        if kind == _INTEGER:
            return int(parts[0], 16)
        if kind == _OBJECTS:
            return np.fromiter(parts[1], object, len(parts[1])).reshape(parts[0])
        dtype, shape, start = parts
        self._left -= math.prod(shape) * (vars(torch)[dtype] if kind == _TENSOR else np.dtype(dtype)).itemsize
        if self._left < 0 or min(shape, default=0) < 0:
            raise ValueError("the arrays take more bytes than there are")
        if kind == _TENSOR:
            tensor = torch.empty(shape, dtype=vars(torch)[dtype])
            _bytes(tensor)[:] = np.frombuffer(self._arrays, np.uint8, tensor.nbytes, start)
            return tensor
        array = np.frombuffer(self._arrays, dtype, math.prod(shape), start).reshape(shape).copy()
        return array if kind == _ARRAY else array[()]
