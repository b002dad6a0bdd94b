"""Stand-ins for a data centre: namespaces for hosts, folders for images, and a control plane with no nodes."""
