"""What each operator reads, writes, aliases and costs, and how it tiles."""
