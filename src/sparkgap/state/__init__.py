"""What is stored about a deployment: its state, orders, launches, logs and key."""
