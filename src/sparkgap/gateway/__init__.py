"""The one public port: it proxies to rank 0, and stays open when the ranks do not."""
