"""Text, JSON and HTML views of plans and layouts."""
