"""Multi-node serving: how the launchers of several hosts find and watch each other."""
