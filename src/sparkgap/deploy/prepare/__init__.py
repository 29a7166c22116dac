"""Puts a launch's engine, files and derived folders on every node."""
