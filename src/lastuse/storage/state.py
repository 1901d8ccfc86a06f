"""The name under which older pickles look for a loaded model's tensors."""

from lastuse.saved.state import Restored

__all__ = ["Restored"]
