"""One command serves a large model from a few small machines, and keeps it serving."""
