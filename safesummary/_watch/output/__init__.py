"""Where the results of watching go: the log, the terminal and the disk."""
