"""Where kept checkpoints go. Their keeper and the report share these names."""

DIRECTORY = "last_finite"
"""Beside the program's own checkpoints."""

NOTE = "last_finite.txt"
"""In a log directory: the directories that hold its run's kept checkpoints, one a line."""
