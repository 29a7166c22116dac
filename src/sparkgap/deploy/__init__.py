"""The only layer that changes a machine: prepare, start, supervise, stop."""
