"""The planner, which turns a captured program into a plan: the search, the trace, the layout and the
verifier.
"""
