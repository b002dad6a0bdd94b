"""A short file for each architecture, over the shared layers."""
