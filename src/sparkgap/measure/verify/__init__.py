"""Whether a server is right. A check returns what it saw, or raises one of the outcomes in `probe`."""
