"""A checkpoint's files and config: finding, downloading and reading them. Nothing here imports torch."""
