"""Reading a checkpoint: its files, and a loader for each stored format."""
