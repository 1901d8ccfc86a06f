"""The pytest plug-in. It loads in every pytest run, so it imports and hooks nothing until it is asked to."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--lastuse-audit` to pytest's options."""
    parser.getgroup("lastuse").addoption(
        "--lastuse-audit",
        action="store_true",
        help="report tensors that the tests keep but never read (or set LASTUSE_AUDIT=1)",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker, and start the audit if it is asked for."""
    config.addinivalue_line(
        "markers", "lastuse(leaks=False, peak=None): fail on a leaked tensor, or on a peak over a size"
    )
    by_variable = os.environ.get("LASTUSE_AUDIT", "").strip().lower() in ("1", "true", "yes", "on")
    if config.getoption("lastuse_audit") or by_variable:
        from lastuse.diagnose.plugin_hooks import SessionAudit

        config.pluginmanager.register(SessionAudit(config), "lastuse-audit")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Start checking markers if any collected test has one."""
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("lastuse-marker") and any(
        i.get_closest_marker("lastuse") for i in session.items
    ):
        from lastuse.diagnose.plugin_hooks import MarkerChecks

        plugins.register(MarkerChecks(), "lastuse-marker")
