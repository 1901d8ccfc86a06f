"""The intermediate representation (IR) of models, training steps and recursive programs.

`nodes.py` has its grammar. Nothing in this folder imports torch.
"""
