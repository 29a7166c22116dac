"""What a launch needs on each node, and what of it is still to do. Pure: `deploy/prepare.py` does the work."""
