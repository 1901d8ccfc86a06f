"""Tools for ordinary eager code: `unread` is the audit and `retained` is the leak finder.

Importing this package does not import torch, because pytest loads `plugin` in every run.
"""
