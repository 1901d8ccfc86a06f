"""The allow list: from the caller, and from `[tool.lastuse]` in the nearest pyproject.toml."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lastuse.errors import FormatError, UsageError

Allow = str | Mapping[str, str] | Iterable[str | tuple[str, str]]

_EXAMPLE = 'allow = { "Scale.bias" = "read only on CUDA" }'


@dataclass(frozen=True)
class AllowEntry:
    """An entry of the allow list: a pattern over names, its reason, and where it was given."""

    pattern: str
    reason: str
    origin: str

    def covers(self, name: str) -> bool:
        """Whether the pattern matches a finding's name."""
        return name == self.pattern or fnmatchcase(name, self.pattern)


def from_argument(allow: Allow) -> list[AllowEntry]:
    """Read `allow=`: patterns with their reasons, or bare ones whose reason is a comment in the code."""
    if not isinstance(allow, Iterable):
        raise UsageError(f"allow takes a dict from patterns to reasons, or a list of patterns, not {allow!r}")
    items = allow.items() if isinstance(allow, Mapping) else [allow] if isinstance(allow, str) else allow
    allowances = []
    for item in items:
        if _is_text(item):
            allowances.append(AllowEntry(str(item), "", "allow="))
        elif isinstance(item, tuple | list) and len(item) == 2 and all(map(_is_text, item)):
            allowances.append(AllowEntry(item[0], item[1], "allow="))
        else:
            raise UsageError(f"the allow entry {item!r} needs a pattern and a reason, both as text")
    return allowances


def from_project(start: Path) -> list[AllowEntry]:
    """The entries of the first pyproject.toml found in `start` or a folder above it."""
    for folder in (start, *start.parents):
        if (path := folder / "pyproject.toml").is_file():
            return [_checked(pattern, reason, path) for pattern, reason in _entries(_allow_value(path), path)]
    return []


def _allow_value(path: Path) -> object:
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read {path}: {error}") from error
    settings = tools.get("lastuse", {}) if isinstance(tools, dict) else {}
    if not isinstance(settings, dict) or settings.keys() - {"allow"}:
        raise FormatError(f"{path}: [tool.lastuse] takes only the key allow, as in {_EXAMPLE}")
    return settings.get("allow", {})


def _entries(allow: object, path: Path) -> list[tuple[object, object]]:
    """Both spellings: a table from pattern to reason, and an array of `{name, reason}` tables."""
    if isinstance(allow, dict):
        return list(allow.items())
    if not isinstance(allow, list):
        raise FormatError(f"{path}: allow must map each pattern to its reason, as in {_EXAMPLE}")
    return [
        (entry.get("name", entry.get("pattern")), entry.get("reason"))
        if isinstance(entry, dict)
        else (entry, None)
        for entry in allow
    ]


def _checked(pattern: object, reason: object, path: Path) -> AllowEntry:
    if not _is_text(pattern):
        raise FormatError(f"{path}: an allow entry has no pattern; write it as in {_EXAMPLE}")
    if isinstance(reason, dict):
        raise FormatError(f"{path}: put quotes around the allow pattern that starts with {pattern!r}")
    if not _is_text(reason):
        raise FormatError(f"{path}: the allow entry {pattern!r} needs a reason, as in {_EXAMPLE}")
    return AllowEntry(str(pattern), str(reason), str(path))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
