"""The test bed: hosts in network namespaces, real engines, and stand-ins for faults that cannot be provoked."""
