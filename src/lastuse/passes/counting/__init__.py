"""The passes that add reference counting to programs with calls and data structures."""
