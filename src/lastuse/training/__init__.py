"""A training step: forward, backward and the update, inside a budget."""
