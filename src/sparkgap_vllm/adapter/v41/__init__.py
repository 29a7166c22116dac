"""What only DeepSeek-V4.1 needs: its tensor names, its rebound layers and Engram on disk."""
