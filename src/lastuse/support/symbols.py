"""Find a function that a loaded library has but does not export, by the symbol table in its ELF file."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_HEADER = struct.Struct("<6s34xQ12xH")  # the magic, and the place and number of the sections
_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<IB3xQ8x")  # the place of its name, its kind, and its address in the library
_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_SYMBOL_TABLE, _FUNCTION = 2, 2
_STEP_BYTES = _SYMBOL.size << 15  # the tables are read in steps, since together they can have 100 MB


class _Section(NamedTuple):
    """The header of one section of an ELF file."""

    kind: int
    offset: int
    size: int
    link: int  # of a symbol table: the section with its names


def hidden_function(library: Path, name: str) -> int | None:
    """Find a function's address in this process.

    It is None if the library is not loaded from that file, or has been stripped.
    """
    if (base := _base_of(library)) is None:
        return None
    with library.open("rb") as file:
        magic, start, count = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC:
            return None
        file.seek(start)
        sections = [_Section(*item) for item in _SECTION.iter_unpack(file.read(count * _SECTION.size))]
        for table in (section for section in sections if section.kind == _SYMBOL_TABLE):
            places = set(_places_of(name.encode() + b"\0", file, sections[table.link]))
            for _, step in _steps(file, table):
                for place, kind, address in _SYMBOL.iter_unpack(step):
                    if place in places and kind & 0xF == _FUNCTION and address:
                        return base + int(address)
    return None


def _base_of(library: Path) -> int | None:
    """Where its first byte is mapped. A file that has been replaced since is listed as deleted."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, offset, _, _, *path = line.split(maxsplit=5)
        if path == [os.fsencode(library.resolve())] and not int(offset, 16):
            return int(addresses.partition(b"-")[0], 16)
    return None


def _places_of(text: bytes, file: BinaryIO, names: _Section) -> Iterator[int]:
    for start, step in _steps(file, names, overlap=len(text)):
        place = -1
        while (place := step.find(text, place + 1)) >= 0:
            yield start + place


def _steps(file: BinaryIO, section: _Section, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    for start in range(0, section.size, _STEP_BYTES):
        file.seek(section.offset + start)
        yield start, file.read(min(_STEP_BYTES + overlap, section.size - start))
