"""`python -m lastuse`, the same as the `lastuse` command."""

from lastuse.cli import main

main()
