"""Pure functions from a Survey to a Plan, its derived folders and the jobs that are still to do."""
