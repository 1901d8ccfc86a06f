"""The name under which older pickles look for a loaded model."""

from lastuse.saved.load import Loaded

__all__ = ["Loaded"]
