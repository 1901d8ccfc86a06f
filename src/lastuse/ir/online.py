"""The names of the online reductions in `ops/online.py`. Each also names how its partial results combine."""

MOMENTS, EXPONENTIALS, EXTREME = "lastuse.moments", "lastuse.exponentials", "lastuse.extreme"
