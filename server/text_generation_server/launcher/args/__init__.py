"""The launcher's flags: `flags.py` declares them, and `settings.py` checks them against each other."""
