"""Save and load fitted models. docs/format.md describes the file.

`schema` declares the saved keys, `writer` and `reader` convert between them and a `FitResult`, `container` handles the
ZIP file, and `migration` converts earlier format versions. `values` converts bases and families, and
`level_lists` moves their long lists to arrays.
"""

import json
import os
import tokenize
import zipfile
import zlib

import msgspec

from ...fitting.result import FitResult
from .container import DESCRIPTION_MEMBER, ArchiveReader, ArchiveWriter
from .level_lists import LevelListPacker, LevelListUnpacker
from .migration import migrate_description
from .reader import decode_result
from .schema import FORMAT, VERSION, Header, ModelRecord, to_json_values
from .writer import encode_result

# What zipfile, json, NumPy's header parser, msgspec and the constructors of bases raise for a damaged file.
_DAMAGED_FILE_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    msgspec.MsgspecError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def save_result(result: FitResult, path: str | os.PathLike[str]) -> None:
    archive = ArchiveWriter()
    record = encode_result(result, archive)
    description = to_json_values(Header(FORMAT, VERSION)) | LevelListPacker(archive).pack(to_json_values(record))
    archive.write(path, json.dumps(description, allow_nan=False))


def load_result(path: str | os.PathLike[str]) -> FitResult:
    """Raise `ValueError` if the file is not a model, or is truncated, inconsistent or of a newer version."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as zip_file:
                archive = ArchiveReader(zip_file, os.fstat(file.fileno()).st_size)
                description = json.loads(archive.read_member(DESCRIPTION_MEMBER))
                header = msgspec.convert(description, Header)
                if header.version <= VERSION:
                    description = migrate_description(description, header.version, archive)
                    description = LevelListUnpacker(archive).unpack(description)
                    return decode_result(msgspec.convert(description, ModelRecord), archive)
        except _DAMAGED_FILE_ERRORS as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{os.fspath(path)} is not a fastphi model, or is truncated or damaged: {reason}"
            ) from error
    raise ValueError(
        f"{os.fspath(path)} has format version {header.version}, newer than the {VERSION} that this release reads; "
        "upgrade fastphi"
    )
