"""Static analyses of a block: aliases, dependence, liveness, modelled memory, and regions that can be
tiled.
"""
