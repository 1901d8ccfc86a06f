"""Who holds what memory: each device's ledger, the stores in which tensors wait outside it, and the net."""
