"""The one public port. It passes requests on to rank 0, and stays open while the ranks restart."""
