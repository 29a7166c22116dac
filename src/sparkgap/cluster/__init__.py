"""The machines: how to reach them, what they are, and how they are joined."""
