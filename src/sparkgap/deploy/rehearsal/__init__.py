"""Tries a launch before its download, with a small model of the same architecture and random weights."""
