"""Pure functions from a trace to a verdict: timeline, cause, pattern, advice."""
