"""`report`."""


def report() -> None:
    """Write facts, plan, findings and logs into one file for a bug report, with secrets removed."""
