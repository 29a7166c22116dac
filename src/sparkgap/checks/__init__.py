"""Rules over what was read from the nodes. They change nothing."""
