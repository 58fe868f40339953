"""Takes out all text that can hold a secret. Nothing is guessed: only what is known to be harmless stays."""

BLANK = "…"  # in place of what was taken out
