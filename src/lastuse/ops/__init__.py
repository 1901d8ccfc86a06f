"""The knowledge of torch's operators: what each reads, writes, aliases and costs, and how it tiles.

`table.py` puts it all behind the `Operators` protocol. The kernels that passes add to programs are here too.
"""
