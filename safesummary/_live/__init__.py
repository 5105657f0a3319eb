"""From a measurement to the disk, where Python is at hand."""
