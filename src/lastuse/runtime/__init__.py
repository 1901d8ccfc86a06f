"""What programs run on: the arena, and counted objects."""
