"""The audit: inputs that an operator keeps alive but does not read.

`recorder` notes what each autograd node saves, `reads` watches what the node then does with it,
`ledger` works out the bytes, and `evidence` turns the totals into findings.
"""
