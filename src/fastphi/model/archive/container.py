"""The ZIP file of a saved model: model.json, and one .npy member for each array."""

import errno
import io
import os
import stat
import uuid
import zipfile
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy import ndarray as Array

DESCRIPTION_MEMBER = "model.json"

# `ArchiveWriter` does not compress. If another tool has, the members may total this multiple of the file's size, plus
# the allowance. The limit keeps a small file from exhausting memory.
_MAX_INFLATION_RATIO = 10
_INFLATION_ALLOWANCE = 1 << 24  # bytes
_BOUNDED_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile inflates others without a bound

_DEFAULT_FILE_MODE = 0o666  # before the umask
_PRIVATE_FILE_MODE = 0o600


class ArchiveWriter:
    """Collects arrays, and then writes the file."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._names_by_id: dict[int, str] = {}
        self._integer_names: set[str] = set()

    def add_array(self, array: Array) -> str:
        """Return the name of its member. An array that several outputs share is stored once."""
        name = self._names_by_id.setdefault(id(array), f"array{len(self._arrays)}")
        self._arrays[name] = array
        return name

    def add_integers(self, array: Array) -> str:
        """Add an integer array, which is written in the smallest signed type that holds its values."""
        name = self.add_array(array)
        self._integer_names.add(name)
        return name

    def add_optional_array(self, array: Array | None) -> str | None:
        return None if array is None else self.add_array(array)

    def write(self, path: str | os.PathLike[str], description: str) -> None:
        """Replace `path` atomically, keeping the permissions of an existing file."""
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".fastphi-{uuid.uuid4().hex}.tmp")
        try:
            existing_mode = _get_existing_mode(target, path)
            initial_mode = _DEFAULT_FILE_MODE if existing_mode is None else _PRIVATE_FILE_MODE
            with open(temporary, "xb", opener=partial(os.open, mode=initial_mode)) as file:
                self._write_members(file, description)
                file.flush()
                os.fsync(file.fileno())
            if existing_mode is not None:
                temporary.chmod(existing_mode)
            temporary.replace(target)
        except OSError as error:
            if not error.errno:
                raise
            # Name the caller's path, not the temporary file.
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            temporary.unlink(missing_ok=True)

    def _write_members(self, file: BinaryIO, description: str) -> None:
        with zipfile.ZipFile(file, "w") as zip_file:
            # An explicit ZipInfo ignores SOURCE_DATE_EPOCH, which may be a date that ZIP cannot represent.
            zip_file.writestr(zipfile.ZipInfo(DESCRIPTION_MEMBER), description)
            for name, array in self._arrays.items():
                stored_array = _narrow_integers(array) if name in self._integer_names else array
                with zip_file.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, stored_array, allow_pickle=False)


def _narrow_integers(array: Array) -> Array:
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    return array.astype(np.min_scalar_type(min(low, -high - 1)), copy=False)


def _get_existing_mode(target: Path, path: str | os.PathLike[str]) -> int | None:
    """Return the mode of the regular file at `target`, or None if nothing is there."""
    if not target.exists():
        return None
    mode = target.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise ValueError(f"{os.fspath(path)} is not a regular file, so a model cannot replace it")
    return mode


class ArchiveReader:
    """Reads members within a bound on memory, and checks each array's shape, dtype and values."""

    def __init__(self, zip_file: zipfile.ZipFile, file_size: int) -> None:
        inflated_size = sum(member.file_size for member in zip_file.infolist())
        if inflated_size > _INFLATION_ALLOWANCE + _MAX_INFLATION_RATIO * file_size:
            raise ValueError(f"its {file_size:,} bytes would inflate to {inflated_size:,}")
        self._zip_file = zip_file
        self._arrays: dict[str, Array] = {}

    def read_member(self, name: str) -> bytes:
        """Inflate no more than the member's declared size, and verify its checksum."""
        info = self._zip_file.getinfo(name)
        if info.compress_type not in _BOUNDED_COMPRESSION_METHODS:
            raise ValueError(f"{name} is compressed by the unsupported method {info.compress_type}")
        with self._zip_file.open(info) as member:
            return member.read(info.file_size + 1)  # reading to the end triggers the checksum

    def read_array(self, name: str, *shape: int | None, dtype: type = np.float64) -> Array:
        """Return the array, after checking its shape, dtype and finiteness. None in `shape` matches any length.

        An array of int64 may be stored in a narrower signed type.
        """
        if name not in self._arrays:
            content = io.BytesIO(self.read_member(f"{name}.npy"))
            self._arrays[name] = np.lib.format.read_array(content, allow_pickle=False)
        array = self._arrays[name]
        has_shape = array.ndim == len(shape) and all(
            expected in (actual, None) for actual, expected in zip(array.shape, shape, strict=True)
        )
        if not has_shape:
            raise ValueError(f"{name} has shape {array.shape}, but the basis needs {shape}")
        has_dtype = array.dtype.kind == "i" if dtype is np.int64 else array.dtype.newbyteorder("=") == dtype
        if not has_dtype or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite {np.dtype(dtype)} values")
        return array.astype(dtype, copy=False)

    def add_array(self, array: Array) -> str:
        """Make an array that a migration computed readable like a member, and return its name."""
        name = f"migrated{len(self._arrays)}"
        self._arrays[name] = array
        return name
