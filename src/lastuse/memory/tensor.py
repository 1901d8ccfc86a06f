"""A tensor whose elements are still in their file, and which eager code can use like any other.

Views, casts, copies and concatenations of it read nothing. Any other operator gets a temporary copy. Before
it is written, or its memory is handed out, it is *loaded*: it gets storage of its own, for good. One
that belongs to a GPU is written on the host instead, as `offloaded.py` describes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice, product
from typing import Any

import torch
from torch import Tensor

from lastuse.errors import FormatError
from lastuse.internals import (
    NO_TORCH_FUNCTION,
    TYPED_STORAGE,
    TensorBase,
    make_wrapper_subclass,
    pytree,
    schema_of,
    share_storage,
    short_name_of,
    watch_data_assignments,
)
from lastuse.memory import scratch
from lastuse.memory.encodings import Encoding
from lastuse.memory.files import File
from lastuse.memory.offloaded import OffloadedSource
from lastuse.memory.recipes import Extent, Geometry, Recipe
from lastuse.memory.records import Record
from lastuse.memory.source import StoredSource, view_of

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_MOST_EXTENTS = 1 << 14  # a recipe that would have more is not worth keeping
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_UNDECLARED_WRITES = ("running_mean", "running_var")
_UNSCALE = _aten._amp_foreach_non_finite_check_and_unscale_.default


def _on_loaded(name: str) -> Callable[..., Any]:
    """A method that hands out the tensor's memory, which its caller may then write."""
    return lambda self, *args, **kwargs: getattr(self.load(), name)(*args, **kwargs)


class StoredTensor(Tensor):
    """A view of a `StoredSource`. It has a shape, strides and a dtype, and no data."""

    _source: StoredSource
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, source: StoredSource, view: Geometry) -> StoredTensor:
        made: StoredTensor = make_wrapper_subclass(
            cls, view.shape, view.strides, view.offset, dtype=source.dtype, device=source.device
        )
        source.give_to(made)
        return made

    @staticmethod
    def dense(recipe: Recipe, like: Tensor, device: torch.device = _CPU) -> StoredTensor:
        """Make one with the dtype, shape and strides of `like`, from a recipe in memory order."""
        source = (
            StoredSource(recipe, like.dtype)
            if device.type == "cpu"
            else OffloadedSource(recipe, like.dtype, device)
        )
        return StoredTensor(source, Geometry.of(like)._replace(offset=0))

    @property
    def is_loaded(self) -> bool:
        """Whether it has storage of its own by now."""
        return self._source.recipe is None

    def load(self, in_scratch: bool | None = None) -> Tensor:
        """Give it storage of its own, and return an ordinary tensor that shares that."""
        if (loaded := self._source.loaded) is None:
            loaded = self._source.load(in_scratch)
        return loaded.as_strided(self.shape, self.stride(), self.storage_offset())

    def make_writable(self) -> None:
        """Move it from its checkpoint to its device's store."""
        self._source.make_writable()

    def read(self) -> Tensor:
        """An ordinary tensor with its values, not to be written."""
        return self._source.read(Geometry.of(self))

    data_ptr, __dlpack__ = _on_loaded("data_ptr"), _on_loaded("__dlpack__")
    _typed_storage, numpy = _on_loaded(TYPED_STORAGE), _on_loaded("numpy")

    def untyped_storage(self) -> torch.UntypedStorage:
        """Load it and return its storage. For a GPU's tensor that waits on the host, return the host's."""
        return self._for_saving().untyped_storage()

    def _for_saving(self) -> Tensor:
        """Savers ask each weight for its storage, and a GPU may have no room for all. They get the host's."""
        source = self._source
        if isinstance(source, OffloadedSource) and source.recipe is not None:
            return view_of(source.shared_on_host(), Geometry.of(self))
        return self.load()

    def share_memory_(self) -> StoredTensor:
        """Load it, and move it to shared memory."""
        self.load().share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether it is loaded, and in shared memory."""
        return self._source.recipe is None and self.load().is_shared()

    def tolist(self) -> Any:
        """Return its values, without loading it."""
        return self.read().tolist()

    @property
    def data(self) -> Tensor:
        """Another stored tensor with the same source. Assigning to it changes the source."""
        return StoredTensor(self._source, Geometry.of(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, StoredTensor):
            source = value._source
        else:
            source = StoredSource(None, value.dtype, value.detach())
        TensorBase.data.__set__(self, StoredTensor(source, Geometry.of(value)))
        source.give_to(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._source.recipe is None:
            return repr(self.load())
        files = ", ".join(dict.fromkeys(record.store.name for record in self._source.recipe.records))
        return f"StoredTensor(size={tuple(self.shape)}, dtype={self.dtype}, in {files})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as an ordinary tensor, so that the file opens without lastuse."""
        return self._like_me(self._for_saving()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        return memo.setdefault(id(self), self._like_me(self.detach().clone()))

    def _like_me(self, tensor: Tensor) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (op.is_view or short_name_of(op) in _UNDECLARED_VIEWS) and isinstance(args[0], StoredTensor):
            return _viewed(op, args, kwargs)
        if short_name_of(op).startswith("new_") or short_name_of(op).endswith("_like"):
            return op(
                *pytree.tree_map_only(StoredTensor, _as_meta, args),
                **{**kwargs, "device": kwargs.get("device") or args[0].device},
            )
        if op in _UNREAD and (made := _UNREAD[op](op, args, kwargs)) is not None:
            return made
        if op is _aten.copy_.default and _is_long_read(*args[:2]):
            return _copied_by_rows(*args[:2])
        if op is _UNSCALE:  # a scaler hands over all gradients at once
            for gradient in args[0]:
                _computed(op, ([gradient], *args[1:]), kwargs)
            return None
        return _computed(op, args, kwargs)


def stored_at(file: File, offset: int, like: Tensor, encoding: Encoding | None = None) -> Tensor:
    """A tensor with the type of `like`, whose first element is at a byte of `file`."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    view = Geometry.of(like)._replace(offset=0)
    record = Record(file, offset, encoding or Encoding.plain(like.dtype), view.span)
    if offset + record.nbytes > file.size:
        raise FormatError(f"{file.name} is cut short")
    return StoredTensor(StoredSource(Recipe.whole(record), like.dtype), view)


def _before_taking_data(value: Tensor) -> None:
    """`plain.data = stored` takes the storage of the body, and calls no operator. So the body gets it."""
    if isinstance(value, StoredTensor):
        share_storage(value, value.load())


watch_data_assignments(_before_taking_data)


def _as_meta(tensor: StoredTensor) -> Tensor:
    return view_of(torch.empty(1 << 56, dtype=tensor.dtype, device="meta"), Geometry.of(tensor))


def _viewed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    made = op(_as_meta(base), *pytree.tree_map_only(StoredTensor, StoredTensor.read, args[1:]), **kwargs)
    if any(item.dtype != base.dtype or item.is_conj() or item.is_neg() for item in pytree.tree_leaves(made)):
        return op(base.load(), *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # a view shares its base's count of versions
        return pytree.tree_map_only(Tensor, lambda item: StoredTensor(base._source, Geometry.of(item)), made)


def _copied(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """A cast or a copy. One that follows a cast which rounded must see the rounded values."""
    tensor, recipe = args[0], args[0]._source.recipe
    device = torch.empty(0, device=kwargs.get("device") or tensor.device).device  # with its index
    is_plain = not kwargs.get("pin_memory") and kwargs.get("layout") in (None, torch.strided)
    if recipe is None or not is_plain or device.type not in ("cpu", "cuda"):
        return None
    like = op(_as_meta(tensor), *args[1:], **{key: item for key, item in kwargs.items() if key != "device"})
    if _may_change(tensor):
        return _copied_on_host(tensor, like, device)
    is_exact = recipe.dtype == tensor.dtype or (
        recipe.dtype.is_floating_point
        and tensor.dtype.is_floating_point
        and recipe.dtype.itemsize < tensor.dtype.itemsize
    )
    if like.dtype != tensor.dtype and not is_exact:
        return None
    view = Geometry.of(tensor).permuted(Geometry.of(like).order)
    return _from_extents(recipe.extents_of(view), like, device)


def _may_change(tensor: StoredTensor) -> bool:
    """Whether its recipe is over memory that is written, and so cannot stand for a copy."""
    return tensor._source.recipe is not None and tensor._source.recipe.is_writable


def _copied_on_host(tensor: Any, like: Tensor, device: torch.device) -> Tensor | None:
    if 0 in tensor.stride() or not tensor.numel():
        return None
    with torch.inference_mode(False):
        made = torch.empty_like(like, device="cpu").copy_(tensor._source.read_on_host(Geometry.of(tensor)))
    if device.type == "cpu":
        return made
    return StoredTensor(
        OffloadedSource.holding(made.as_strided((made.numel(),), (1,)), device), Geometry.of(made)
    )


def _joined(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`cat` or `stack`: for each index of the outer dimensions, the part of each tensor in turn."""
    tensors = args[0]
    if not all(isinstance(item, StoredTensor) and item._source.recipe and item.numel() for item in tensors):
        return None
    if any(map(_may_change, tensors)) or len({item.device for item in tensors}) > 1:
        return None
    like = op([_as_meta(item) for item in tensors], *args[1:], **kwargs)
    if len({(item.dtype, item._source.recipe.dtype) for item in tensors}) > 1 or not like.is_contiguous():
        return None
    outer = like.shape[: (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % like.dim()]

    def part(tensor: Any, index: tuple[int, ...]) -> Iterator[Extent]:
        view = Geometry.of(tensor)
        for position in index:
            view = view.row(position)
        extents: Iterator[Extent] = tensor._source.recipe.extents_of(view)
        return extents

    parts = (part(tensor, index) for index in product(*map(range, outer)) for tensor in tensors)
    return _from_extents(chain.from_iterable(parts), like, tensors[0].device)


def _from_extents(extents: Iterable[Extent], like: Tensor, device: torch.device) -> Tensor | None:
    listed = list(islice(extents, _MOST_EXTENTS)) if like.numel() else []
    return StoredTensor.dense(Recipe(listed), like, device) if 0 < len(listed) < _MOST_EXTENTS else None


# These give a recipe where they can, and else None.
_UNREAD: dict[Any, Callable[..., Tensor | None]] = {
    _aten._to_copy.default: _copied,
    _aten.clone.default: _copied,
    _aten.cat.default: _joined,
    _aten.stack.default: _joined,
}


def _is_long_read(target: Tensor, tensor: Any) -> bool:
    """Whether a copy comes from a file, as in `load_state_dict`, and is worth making in pieces."""
    if not isinstance(tensor, StoredTensor) or tensor.is_loaded or _may_change(tensor):
        return False
    is_plain = type(target) in (Tensor, torch.nn.Parameter, StoredTensor) and target.layout == torch.strided
    is_apart = getattr(target, "_source", None) is not tensor._source
    return is_plain and is_apart and target.shape == tensor.shape and tensor.nbytes > scratch.CHUNK_BYTES


def _copied_by_rows(target: Tensor, tensor: StoredTensor) -> Tensor:
    rows = max(scratch.CHUNK_BYTES * len(tensor) // tensor.nbytes, 1)
    for place, part in zip(target.split(rows), tensor.split(rows), strict=True):
        _computed(_aten.copy_.default, (place, part), {})
        scratch.put_away(target._source.loaded if isinstance(target, StoredTensor) else target)
    return target


def _computed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Whatever the call writes is loaded first, so that its other operands see the same storage."""
    given = dict(zip((item.name for item in schema_of(op).arguments), args, strict=False)) | kwargs
    written = [
        tensor
        for item in schema_of(op).arguments
        if (item.alias_info and item.alias_info.is_write) or item.name in _UNDECLARED_WRITES
        for tensor in pytree.tree_leaves(given.get(item.name))
        if isinstance(tensor, StoredTensor)
    ]
    if torch.Tag.inplace_view in op.tags:
        for tensor in written:
            tensor.load()
    with ExitStack() as stack:
        loaded = {id(item): stack.enter_context(item._source.writing(Geometry.of(item))) for item in written}
        real_args, real_kwargs = pytree.tree_map_only(
            StoredTensor, lambda item: loaded[id(item)] if id(item) in loaded else item.read(), (args, kwargs)
        )
        result = op(*real_args, **real_kwargs)
    for tensor in written:
        if torch.Tag.inplace_view in op.tags or loaded[id(tensor)].shape != tensor.shape:
            tensor.data = loaded[id(tensor)]
    wrappers = {id(loaded[id(tensor)]): tensor for tensor in written}
    return pytree.tree_map_only(Tensor, lambda item: wrappers.get(id(item), item), result)
