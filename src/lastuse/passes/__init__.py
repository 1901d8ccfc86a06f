"""Rewrites of the IR, one to a file. `pipeline` lists their order. Imports without torch."""
