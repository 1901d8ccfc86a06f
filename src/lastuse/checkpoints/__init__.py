"""Readers of published checkpoints, which give models weights that stay in their files."""
