class Refusal(ValueError):
    """Why the plugin cannot go on, and what to do. It is marked so that it can be found in vLLM's log."""

    def __str__(self) -> str:
        return f"sparkgap: {super().__str__()}"
