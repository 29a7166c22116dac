"""Is a server right, and is it fast? Everything here works on any OpenAI-compatible URL."""
