"""Programs and plans as JSON, for the plans that are kept on disk and for saved files."""
