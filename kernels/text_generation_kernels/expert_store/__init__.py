"""The expert store: routed experts that stay on disk, and are read into a cache of limited size as steps need them."""
