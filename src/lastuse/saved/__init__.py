"""Saving compiled models to files, and loading them. `docs/saving.md` describes the format."""
