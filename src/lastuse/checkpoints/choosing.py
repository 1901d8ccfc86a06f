"""The search for a model's weights in a training checkpoint: in which dict they are, and under which
prefix.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lastuse.checkpoints.pickled import Unknown
from lastuse.errors import FormatError, UsageError

# The attributes under which torch's wrappers keep the module that they wrap.
_WRAPPERS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_EXTRA_STATE = "_extra_state"  # ends the key of what a module's `get_extra_state` gave


class _Candidate(NamedTuple):
    """The entries of one dict that start with one prefix."""

    path: str  # of the dict; it ends in a dot, or is empty, as does the prefix
    entries: Mapping[Any, Any]
    prefix: str
    named: int  # how many of the model's tensors it has a name for
    fits: bool  # whether it has them all, with their shapes

    @property
    def name(self) -> str:
        return self.path + self.prefix

    @property
    def is_part_of_a_model(self) -> bool:
        """Whether it leaves out some tensors of a plain state_dict, as a layer of a larger model does."""
        tensors = (str(key) for key, item in self.entries.items() if isinstance(item, Tensor))
        return not self.path and not all(_unwrapped(key).startswith(self.prefix) for key in tensors)


def state_dict_for(model: nn.Module, saved: Mapping[Any, Any], key: str | None, file: str) -> dict[str, Any]:
    """Extract the model's weights from a checkpoint, under the model's own names.

    If several parts fit, the user must choose one with `key`.
    """
    own = model.state_dict(keep_vars=True)
    tensors = {_unwrapped(name): item for name, item in own.items() if isinstance(item, Tensor)}
    found = [
        item for path, entries in _dicts(saved, "", set()) for item in _candidates(path, entries, tensors)
    ]
    if key is not None:
        return _renamed(_best(_with_key(found, key, file), file), own, file)
    whole = [item for item in found if not item.is_part_of_a_model] or [_Candidate("", saved, "", 0, False)]
    parts = [item for item in found if item.fits]
    finds_its_part = hasattr(model, "base_model_prefix")  # as a model of transformers does
    if parts and not finds_its_part and not any(item.named for item in whole):
        raise UsageError(f"{file} holds more than the model; choose a part of it with {_keys(parts)}")
    return _renamed(_best(whole, file), own, file)


def _unwrapped(name: str) -> str:
    *modules, last = name.split(".")
    return ".".join([*(item for item in modules if item not in _WRAPPERS), last])


def _dicts(saved: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each dict that has a tensor, with its path. A pickle may hold one twice, or inside itself."""
    saved = saved.entries if isinstance(saved, Unknown) else saved
    if not isinstance(saved, Mapping | list | tuple) or id(saved) in seen:
        return
    if isinstance(saved, Mapping) and any(isinstance(item, Tensor) for item in saved.values()):
        yield path, saved
    for key, item in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        if not str(key).endswith(_EXTRA_STATE):
            yield from _dicts(item, f"{path}{key}.", seen | {id(saved)})


def _candidates(path: str, entries: Mapping[Any, Any], tensors: Mapping[str, Tensor]) -> Iterator[_Candidate]:
    """The whole dict, and each prefix after which comes a name of the model's. Tied tensors count once."""
    matches: defaultdict[str, dict[Tensor, bool]] = defaultdict(dict, {"": {}})
    for key, item in entries.items():
        parts = _unwrapped(str(key)).split(".") if isinstance(item, Tensor) else []
        for at in range(len(parts)):
            if (tensor := tensors.get(".".join(parts[at:]))) is not None:
                prefix = "".join(f"{part}." for part in parts[:at])
                matches[prefix][tensor] = nn.parameter.is_lazy(tensor) or tensor.shape == item.shape
    count = len(set(tensors.values()))
    for prefix, shaped in matches.items():
        yield _Candidate(path, entries, prefix, len(shaped), sum(shaped.values()) == count)


def _with_key(found: list[_Candidate], key: str, file: str) -> list[_Candidate]:
    """Select the candidates whose names start with `key`, or failing that contain it."""
    wanted = f"{key.strip('.')}."
    for text in (wanted, _unwrapped(wanted)):
        starting = [item for item in found if item.name.startswith(text)]
        if chosen := starting or [item for item in found if f".{text}" in item.name]:
            return chosen
    fitting = [item for item in found if item.fits]
    advice = f"; what fits the model is {_keys(fitting)}" if fitting else ""
    raise UsageError(f"{file} has no weights under key={key!r}{advice}")


def _best(found: list[_Candidate], file: str) -> _Candidate:
    """Choose the candidate that fits, or else the closest: a module may rename keys as it loads, or lack
    some.
    """
    most = max(item.named for item in found)
    best = [item for item in found if item.fits] or [item for item in found if item.named == most]
    outermost = min(best, key=lambda item: len(item.name))
    if all(item.name.startswith(outermost.name) for item in best):
        return outermost
    if not most:
        raise FormatError(f"nothing in {file} has the names of the model's weights")
    raise UsageError(f"{file} has several sets of weights for the model; choose one with {_keys(best)}")


def _keys(found: list[_Candidate]) -> str:
    return " or ".join(f"key={item.name.removesuffix('.')!r}" for item in found)


def _renamed(chosen: _Candidate, own: Mapping[str, Any], file: str) -> dict[str, Any]:
    """Strip the prefix from the chosen keys, and exchange the saved model's wrappers for this model's."""
    names, state = {_unwrapped(name): name for name in own}, OrderedDict[str, Any]()
    children = tuple({name.partition(".")[0] for name in names})
    inside = _under_prefix(chosen.entries, chosen.prefix)
    is_wrapped = all(_unwrapped(key) != key for key, plain in inside.items() if plain in names)
    is_wrapped = is_wrapped and bool(chosen.named) and not any(key in own for key in inside)
    for key, plain in inside.items():
        item = chosen.entries[key]
        is_weight = isinstance(item, Tensor) and not (is_wrapped and _unwrapped(key) == key)
        if not (is_weight or plain.startswith(children) or plain.endswith(_EXTRA_STATE)):
            continue  # such as the epoch, or a wrapper's own count
        name = key if key in own and not chosen.prefix else names.get(plain, plain)
        if name in state:
            raise FormatError(f"{file} has {plain} twice, under different prefixes")
        if unknown := next(_unknowns(item), None):
            raise FormatError(f"{key} in {file} holds a {unknown.origin}, which lastuse does not unpickle")
        state[name] = item
    vars(state)["_metadata"] = _versions(chosen, own)
    return state


def _under_prefix(keys: Iterable[Any], prefix: str) -> dict[str, str]:
    """For each key that has the prefix, what follows that, without wrappers."""
    plain = {key: _unwrapped(key) for key in keys if isinstance(key, str)}
    return {key: name.removeprefix(prefix) for key, name in plain.items() if name.startswith(prefix)}


def _versions(chosen: _Candidate, own: Iterable[str]) -> dict[str, Any]:
    """Rename a state_dict's `_metadata`, by which each module recognises an older layout of its keys."""
    notes = {f"{path}.".lstrip("."): item for path, item in getattr(chosen.entries, "_metadata", {}).items()}
    parents = (name[: at + 1] for name in own for at, letter in enumerate(name) if letter == ".")
    paths = {_unwrapped(path): path for path in parents}  # the innermost, where several are alike
    return {
        paths.get(plain, plain).removesuffix("."): notes[path]
        for path, plain in _under_prefix(notes, chosen.prefix).items()
    }


def _unknowns(item: Any) -> Iterator[Any]:
    if isinstance(item, Unknown) or (isinstance(item, type) and issubclass(item, Unknown)):
        yield item
    elif isinstance(item, Mapping):
        yield from _unknowns([*item, *item.values()])
    elif isinstance(item, list | tuple | set | frozenset):
        for inner in item:
            yield from _unknowns(inner)
    elif hasattr(item, "__dict__") and not isinstance(item, Tensor | type):
        yield from _unknowns(vars(item))
