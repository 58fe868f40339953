"""Pure functions from a timeline or a log to typed facts: outcome, cause, pattern. report/ words them."""
