"""One run's life: start, danger, rescue, end."""
