"""Reading a checkpoint's weights: its tensors, a loader for each stored format, and quantisers."""
