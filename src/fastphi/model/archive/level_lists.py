"""Move the long lists of levels and of combinations between model.json and arrays, which are smaller and faster."""

import json
from typing import Any

import msgspec
import numpy as np

from ...bases import Categorical
from ...sources.levels import PLACEHOLDERS, Levels
from .container import ArchiveReader, ArchiveWriter
from .schema import LevelsRecord, to_json_values

_MAX_INLINE_LENGTH = 512  # shorter lists stay in model.json, where they can be read


class LevelListPacker:
    """Replaces long lists in a description by the names of arrays. Levels that several terms share are stored once."""

    def __init__(self, archive: ArchiveWriter) -> None:
        self._archive = archive
        self._records: list[tuple[list[Any], LevelsRecord]] = []

    def pack(self, value: Any) -> Any:
        """Return a copy of `value`, which is a description or a part of one."""
        if isinstance(value, list | tuple):
            return [self.pack(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("kind") == "Categorical":
            levels = self._pack_levels(value["arguments"]["levels"])
            return value | {"arguments": value["arguments"] | {"levels": levels}}
        return {
            key: list(map(self._pack_combinations, item)) if key == "combinations" and item else self.pack(item)
            for key, item in value.items()
        }

    def _pack_combinations(self, codes: list[list[int]] | None) -> Any:
        if codes is None or len(codes[0]) <= _MAX_INLINE_LENGTH:
            return codes
        return self._archive.add_integers(np.array(codes))

    def _pack_levels(self, values: Any) -> Any:
        if values is None or len(values) <= _MAX_INLINE_LENGTH:
            return values
        # Equal values may differ in type, as True and 1 do.
        matches = (record for stored, record in self._records if stored == values and _has_same_types(stored, values))
        record = next(matches, None)
        if record is None:
            integers = Levels(values).integers
            others = values if integers is None else values[len(integers) :]
            text = json.dumps(others, allow_nan=False, separators=(",", ":"))
            record = LevelsRecord(
                integers=None if integers is None else self._archive.add_integers(integers),
                others=self._archive.add_array(np.frombuffer(text.encode(), np.uint8)),
            )
            self._records.append((values, record))
        return to_json_values(record)


def _has_same_types(first: list[Any], second: list[Any]) -> bool:
    return list(map(type, first)) == list(map(type, second))


class LevelListUnpacker:
    """The inverse of `LevelListPacker`."""

    def __init__(self, archive: ArchiveReader) -> None:
        self._archive = archive
        self._levels: dict[LevelsRecord, Levels] = {}

    def unpack(self, value: Any) -> Any:
        """Return a copy of `value`, which is a description or a part of one."""
        if isinstance(value, list):
            return [self.unpack(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("kind") == "Categorical":
            levels = self._unpack_levels(value["arguments"]["levels"])
            return value | {"arguments": value["arguments"] | {"levels": levels}}
        return {
            key: list(map(self._unpack_combinations, item)) if key == "combinations" and item else self.unpack(item)
            for key, item in value.items()
        }

    def _unpack_combinations(self, codes: Any) -> Any:
        return self._archive.read_array(codes, None, None, dtype=np.int64).tolist() if isinstance(codes, str) else codes

    def _unpack_levels(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        record = msgspec.convert(value, LevelsRecord)
        if record not in self._levels:
            self._levels[record] = self._read_levels(record)
        return self._levels[record]

    def _read_levels(self, record: LevelsRecord) -> Any:
        others = json.loads(self._archive.read_array(record.others, None, dtype=np.uint8).tobytes())
        if record.integers is None:
            return Categorical(levels=msgspec.convert(others, list)).levels  # the constructor validates them
        integers = self._archive.read_array(record.integers, None, dtype=np.int64)
        has_duplicates = np.any(np.diff(np.sort(integers)) == 0) or len(set(others)) < len(others)
        if not integers.size or has_duplicates or not set(others) <= set(PLACEHOLDERS):
            raise ValueError(f"{record.integers} and {record.others} must hold distinct integers and placeholders")
        return Levels.from_integers(integers, tuple(others))
