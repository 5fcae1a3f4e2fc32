"""The plan, and the files that it is read from. Nothing here imports torch."""
