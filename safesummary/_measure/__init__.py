"""From whatever was passed to a summary to a few numbers, on the device that holds it."""
