"""One IR for flat models, training steps and recursive programs. Imports without torch."""
