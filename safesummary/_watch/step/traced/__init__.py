"""A traced step, with or without XLA. Ops judge it, and ops undo it."""
