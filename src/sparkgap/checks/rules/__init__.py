"""The rules. Each reads what was found and yields findings."""
