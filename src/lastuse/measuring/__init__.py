"""Memory and time, measured from outside the planner."""
