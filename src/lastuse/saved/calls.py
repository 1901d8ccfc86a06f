"""The arguments that a saved program takes, and how a call is checked against them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lastuse.capture.guards import ShapeAndStrides
from lastuse.capture.specs import Instance, Leaf, Pairs, Slice, Spec, Tuple, leaf_paths
from lastuse.capture.trees import Flattened, Rebuilt
from lastuse.ir.nodes import Name
from lastuse.ir.types import TensorType
from lastuse.jit.cache import CacheEntry
from lastuse.ops.resolve import constant, name_of
from lastuse.saved.trees import decode_tree, encode_tree


def encode_call(entry: CacheEntry, names: Sequence[str]) -> dict[str, Any]:
    """Describe a capture's arguments as JSON: their structure, and each tensor's type and strides."""
    spec, guard, capture = entry.key.spec, entry.guard, entry.capture
    types = {leaf: var.type for leaf, var in zip(capture.passed, capture.block.params, strict=False)}
    leaves: list[Any] = []
    for leaf, measure in enumerate(guard.example):
        type_ = types.get(leaf)
        if isinstance(type_, TensorType) and isinstance(measure, ShapeAndStrides):
            leaves.append(
                [
                    type_.dtype,
                    type_.device,
                    list(measure.shape),
                    list(measure.strides),
                    guard.offsets.get(leaf, 0),
                ]
            )
        else:
            leaves.append(measure)
    return {"names": list(names), "tree": encode_tree(spec), "leaves": leaves}


@dataclass(frozen=True)
class SavedCall:
    """The arguments of the call that was captured. `examples` are its leaves, on the meta device."""

    names: tuple[str, ...]  # of the parameters that may be given by position
    tree: Any
    spec: Spec
    positional_count: int
    keywords: tuple[str, ...]
    examples: list[Any]
    devices: list[str | None]

    @staticmethod
    def decode(data: dict[str, Any]) -> SavedCall:
        """Read what `encode_call` wrote."""
        leaves = data["leaves"]
        examples = [_example(*leaf) if isinstance(leaf, list) else int(leaf) for leaf in leaves]
        devices = [leaf[1] if isinstance(leaf, list) else None for leaf in leaves]
        match spec := decode_tree(data["tree"]):
            case Tuple(_, (Tuple(_, args), Instance(_, kwargs, _))):
                names, keywords = tuple(data["names"]), tuple(dict(kwargs))
                return SavedCall(names, data["tree"], spec, len(args), keywords, examples, devices)
        raise ValueError("the saved arguments are not those of a call")

    def arranged(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the same arguments, each by position or by keyword as in the saved call, and in its
        order.
        """
        count, keywords = self.positional_count, list(self.keywords)
        if len(args) == count and list(kwargs) == keywords:
            return args, kwargs
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        positional = self.names[:count]
        if len(args) == count and kwargs.keys() == set(keywords):
            return args, {key: kwargs[key] for key in keywords}
        if len(given) == len(args) + len(kwargs) == count + len(keywords) and given.keys() == {
            *positional,
            *keywords,
        }:
            return tuple(given[name] for name in positional), {key: given[key] for key in keywords}
        return args, kwargs

    def is_like(self, arguments: Flattened) -> bool:
        """Return whether the arguments match the saved ones in all but sizes, strides and integers."""
        if encode_tree(arguments.spec) != self.tree:
            return False
        triples = zip(arguments.leaves, self.examples, self.devices, strict=True)
        return all(_kind(leaf, None) == _kind(example, device) for leaf, example, device in triples)

    def adapted(self, arguments: Flattened) -> Any:
        """Adapt arguments to the saved call: separate repeated tensors, and copy those with other strides."""
        leaves: list[Any] = []
        spec = _apart(arguments.spec, arguments.leaves, leaves)
        if len(leaves) == len(self.examples):
            leaves = list(map(_restrided, leaves, self.examples))
        return Rebuilt(spec, leaves).root

    def mismatch(self, arguments: Flattened, advice: str) -> str:
        """Write the message for a call that the program cannot serve, showing both calls."""
        if len(list(leaf_paths(self.spec))) > len(self.examples):
            advice += ", and one tensor wherever the saved call had one in several places"
        saved = _call_text(self.spec, list(map(_Shown, self.examples, self.devices)))
        given = _call_text(arguments.spec, [_Shown(leaf, None) for leaf in arguments.leaves])
        return f"the loaded model cannot serve this call; {advice}\n  saved: {saved}\n  given: {given}"


def _apart(spec: Spec, old: list[Any], new: list[Any]) -> Spec:
    """The description with each mention of a leaf as a leaf of its own, which is added to `new`."""

    def each(pairs: Pairs) -> Pairs:
        return tuple((key, _apart(item, old, new)) for key, item in pairs)

    match spec:
        case Leaf(position):
            leaf = old[position]
            new.append(leaf.detach() if isinstance(leaf, torch.Tensor) else leaf)
            return Leaf(len(new) - 1)
        case Instance(cls, pairs, attributes):
            return Instance(cls, each(pairs), each(attributes))
        case Tuple(cls, items):
            return Tuple(cls, tuple(_apart(item, old, new) for item in items))
        case Slice():
            return Slice(*(_apart(item, old, new) for item in spec))
    return spec


def _restrided(leaf: Any, example: Any) -> Any:
    if not isinstance(leaf, torch.Tensor) or leaf.shape != getattr(example, "shape", None):
        return leaf
    if leaf.stride() == example.stride():
        return leaf
    return torch.empty_like(example, dtype=leaf.dtype, device=leaf.device).copy_(leaf)


def _example(dtype: str, device: str, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
    flat = torch.empty(1 << 56, dtype=constant(Name(dtype)), device="meta")
    return flat.as_strided(shape, strides, offset)


def _kind(leaf: Any, device: str | None) -> Any:
    return (leaf.dtype, device or str(leaf.device), leaf.dim()) if isinstance(leaf, torch.Tensor) else int


@dataclass(frozen=True, repr=False)
class _Shown:
    """A leaf as an error message shows it."""

    leaf: Any
    device: str | None

    def __repr__(self) -> str:
        if not isinstance(leaf := self.leaf, torch.Tensor):
            return repr(leaf)
        device = self.device or str(leaf.device)
        strides = "" if leaf.is_contiguous() else f" with strides {leaf.stride()}"
        return f"{name_of(leaf.dtype)}{list(leaf.shape)}{strides}{'' if device == 'cpu' else f' on {device}'}"


def _call_text(spec: Spec, leaves: list[_Shown]) -> str:
    args, kwargs = Rebuilt(spec, leaves).root
    return ", ".join(
        [*map(_argument_text, args), *(f"{key}={_argument_text(item)}" for key, item in kwargs.items())]
    )


def _argument_text(item: Any) -> str:
    """An object's own `repr` might not survive finding text in place of its tensors."""
    try:
        return repr(item)[:400]
    except Exception:
        return f"a {type(item).__name__}"
