"""The launcher's flags: their declarations, values and checks."""
