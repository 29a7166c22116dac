"""The resident process on the head: it holds the gateway, starts the ranks and restarts them."""
