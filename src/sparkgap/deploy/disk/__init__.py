"""What sparkgap keeps on the nodes, what needs it, and its removal."""
