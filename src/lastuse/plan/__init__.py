"""From a captured program to a plan: the search, the layout and the verifier."""
