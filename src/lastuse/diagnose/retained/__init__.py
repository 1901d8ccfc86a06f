"""The leak finder: storage that a block makes and that outlives it.

`births` knows which storages are new, `references` what points to what, also through autograd's C++
nodes, and `holders` and `cycles` explain the survivors that are reachable and those that are not.
"""
