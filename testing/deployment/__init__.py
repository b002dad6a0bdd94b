"""Deployment test helpers: network namespaces as hosts, folders as images, and Kubernetes with no nodes."""
