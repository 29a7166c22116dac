"""The rules. Each is a function that yields findings, and that a decorator of registry.py declares and registers."""
