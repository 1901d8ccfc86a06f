"""The reader of files from `torch.save`, in its zip format or in the one that it had before 1.6.

A training checkpoint may hold any objects beside its weights. Nothing that a file names is imported or run:
tensors and plain data are rebuilt here, and any other object becomes an `Unknown`.
"""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lastuse.errors import Error, FormatError
from lastuse.memory.files import File
from lastuse.memory.tensor import stored_at

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the padding
_COUNT = struct.Struct("<q")  # of a storage's elements, before them in the old format
_STORAGE_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexDouble": torch.complex128, "ComplexFloat": torch.complex64,
    "Untyped": torch.uint8, "QInt8": torch.int8, "QUInt8": torch.uint8, "QInt32": torch.int32,
}  # fmt: skip
_DATA = {
    "collections.OrderedDict": OrderedDict, "collections.Counter": Counter, "builtins.set": set,
    "builtins.frozenset": frozenset, "builtins.complex": complex, "builtins.bytes": bytes,
    "builtins.bytearray": bytearray, "torch.Size": torch.Size, "torch.device": torch.device,
}  # fmt: skip


class Unknown:
    """A placeholder for an object that is not rebuilt.

    If that was a kind of dict, `entries` has its items.
    """

    origin: str
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Unknown:
        made = super().__new__(cls)
        made.entries = {}
        return made

    def __call__(self, *args: Any) -> Unknown:
        return type(self)()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def _ignore(self, given: Any) -> None:
        """The other ways in which a pickle fills an object."""

    __setstate__ = append = extend = add = _ignore


def _unknown(origin: str) -> type[Unknown]:
    return type("Unknown", (Unknown,), {"origin": origin})


class _ByteRange(NamedTuple):
    """The position of a storage's bytes in the file."""

    offset: int
    nbytes: int


class _Storage(NamedTuple):
    """A storage as a pickle refers to it."""

    key: str
    dtype: torch.dtype
    skipped: int  # the elements before it, where it is part of another


def is_pickled(file: File) -> bool:
    """Return whether a file starts as one of `torch.save`'s formats does."""
    front = file.read(0, 32)
    return front.startswith(_ZIP_MAGIC) or _OLD_MAGIC in front


def read_pickled(file: File) -> dict[Any, Any]:
    """Read the saved dict, with stored tensors in it. A tuple or a list gets its positions as keys."""
    try:
        with io.BufferedReader(_Stream(file)) as stream:
            read = _read_archive if file.read(0, len(_ZIP_MAGIC)) == _ZIP_MAGIC else _read_old_format
            saved = read(file, stream)
    except Error:
        raise
    except (zipfile.BadZipFile, EOFError):
        raise FormatError(f"{file.name} is cut short or damaged") from None
    except Exception as error:  # a damaged pickle raises anything
        raise FormatError(f"{file.name} is damaged: {error!r}") from None
    if isinstance(saved, Unknown) and not saved.entries:
        raise FormatError(f"{file.name} holds more than tensors, a {saved.origin}; save its state_dict")
    found = saved.entries if isinstance(saved, Unknown) else saved
    if isinstance(found, list | tuple) and any(isinstance(item, dict) for item in found):
        return {str(at): item for at, item in enumerate(found)}
    if not isinstance(found, dict):
        raise FormatError(f"{file.name} is not a state_dict: it has no tensors under names")
    return found


def _read_archive(file: File, stream: IO[bytes]) -> Any:
    """Read the zip format. It bypasses `zipfile`'s reading, which insists on CRCs that torch may omit."""
    with zipfile.ZipFile(stream) as archive:
        entries = {item.filename.partition("/")[2]: item for item in archive.infolist()}
    places = {name: _ByteRange(_start_of(item, file), item.file_size) for name, item in entries.items()}
    is_compressed = any(item.compress_type != zipfile.ZIP_STORED for item in entries.values())
    if is_compressed or ("byteorder" in places and file.read(*places["byteorder"]) == b"big"):
        raise FormatError(f"{file.name} is compressed or big-endian; load it and save it again")
    if "data.pkl" not in places:
        raise FormatError(f"{file.name} is damaged, or is an archive that torch.save did not write")
    for name, item in entries.items():
        if not name.startswith("data/") and item.CRC not in (0, zlib.crc32(file.read(*places[name]))):
            raise FormatError(f"{file.name} is damaged")
    storages = {name.removeprefix("data/"): place for name, place in places.items()}
    return _Unpickler(io.BytesIO(file.read(*places["data.pkl"])), file, storages).load()


def _start_of(entry: zipfile.ZipInfo, file: File) -> int:
    """An entry's data follows its own header, a name and padding."""
    header = file.read(entry.header_offset, _ZIP_HEADER.size)
    return entry.header_offset + _ZIP_HEADER.size + int(sum(_ZIP_HEADER.unpack(header)))


def _read_old_format(file: File, stream: IO[bytes]) -> Any:
    """Read five pickles and then the storages. The fourth is read twice, since it has their lengths."""
    _magic, _version, machine = (_Unpickler(stream, file, None).load() for _ in range(3))
    if not machine["little_endian"]:
        raise FormatError(f"{file.name} is big-endian; load it and save it again")
    start, survey = stream.tell(), _Unpickler(stream, file, None)
    survey.load()
    keys = _Unpickler(stream, file, None).load()
    places, end = {}, stream.tell()
    for key in keys:
        count, dtype = survey.counts[key]
        if end + _COUNT.size + count * dtype.itemsize > file.size:
            raise FormatError(f"{file.name} is cut short")
        if file.read(end, _COUNT.size) != _COUNT.pack(count):
            raise FormatError(f"{file.name} is damaged")
        places[key] = _ByteRange(end + _COUNT.size, count * dtype.itemsize)
        end = sum(places[key])
    stream.seek(start)
    return _Unpickler(stream, file, places).load()


class _Unpickler(pickle.Unpickler):
    """A reader of one pickle. Without `places` it only finds the storages, and makes no tensors."""

    def __init__(self, stream: IO[bytes], file: File, places: Mapping[str, _ByteRange] | None) -> None:
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self._file, self._places = file, places
        self.counts: dict[str, tuple[int, torch.dtype]] = {}  # of the elements of each storage

    def find_class(self, module: str, name: str) -> Any:
        """A pickle can set attributes of what it is given here, so each function is a new object."""
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if path in _DATA:
            return partial(_DATA[path])
        if module in ("torch", "torch.cuda", "torch.storage") and name.endswith("Storage"):
            return _STORAGE_DTYPES.get(name.removesuffix("Storage")) or _unknown(path)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        builders: dict[str, Callable[..., Any]] = {
            "_codecs.encode": lambda text, encoding: text.encode("latin1"),
            "torch._utils._rebuild_tensor": self._typed_tensor,
            "torch._utils._rebuild_tensor_v2": self._typed_tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor,
            "torch._utils._rebuild_parameter": lambda data, *rest: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
            "torch._tensor._rebuild_from_type_v2": _with_attributes,
        }
        if path in builders:
            return partial(builders[path])
        return _allowed_by_user().get(path) or _unknown(path)

    def persistent_load(self, reference: Any) -> Any:
        kind, first, *rest = reference
        if kind == "module":  # the old format refers so to the class of a module
            return first
        key, _device, count, *part = rest
        if not isinstance(first, torch.dtype):
            return first()
        self.counts.setdefault(key, (count, first))
        return _Storage(key, first, part[0][1] if part and part[0] else 0)

    def _typed_tensor(self, storage: _Storage, *rest: Any) -> Tensor | Unknown | None:
        start, shape, strides, *others = rest
        flags = others[2] if len(others) > 2 else None
        return self._tensor(storage, start, shape, strides, False, None, storage.dtype, flags)

    def _tensor(
        self,
        storage: _Storage,
        start: int,
        shape: Sequence[int],
        strides: Sequence[int],
        requires_grad: bool,
        hooks: Any,
        dtype: torch.dtype,
        flags: Mapping[str, bool] | None = None,
    ) -> Tensor | Unknown | None:
        if self._places is None:
            return None
        if flags and any(flags.values()):
            return _unknown("conjugated or negated view")()
        place, like = (
            self._places[storage.key],
            torch.empty_strided(shape, strides, dtype=dtype, device="meta"),
        )
        skipped = (storage.skipped + start) * dtype.itemsize
        if like.numel() and not 0 <= skipped <= place.nbytes - like.untyped_storage().nbytes():
            raise FormatError(f"{self._file.name} is damaged: a tensor reaches past its storage")
        return stored_at(self._file, place.offset + skipped, like)


def _with_attributes(build: Callable[..., Any], cls: Any, args: Sequence[Any], attributes: Any) -> Any:
    """A tensor that had attributes, or was of a subclass, whose values may then mean something else."""
    origin = getattr(cls, "origin", None) or cls.__name__
    return build(*args) if origin == "torch.Tensor" else _unknown(origin)()


def _allowed_by_user() -> dict[str, Any]:
    """What was given to `torch.serialization.add_safe_globals`, by its name in a pickle."""
    found = {}
    for item in torch.serialization.get_safe_globals():
        allowed, name = item if isinstance(item, tuple) else (item, f"{item.__module__}.{item.__qualname__}")
        if not name.startswith("torch."):  # torch adds its own kinds of tensor, which need real data
            found[name] = allowed
    return found


class _Stream(io.RawIOBase):
    """A file as a stream with a position of its own."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._file.size - self._position, 0)]
        self._file.read_into(room, self._position)
        self._position += len(room)
        return len(room)
