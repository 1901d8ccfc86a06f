"""The compiler's passes, one rewrite of the IR in each file. `pipeline.py` lists their order.

Each module shows a function before the pass and its body after it, once dead code is removed. `...` stands
for text that is left out. Nothing in this folder imports torch. `docs/architecture.md` says how to add a
pass.
"""
