"""The saved form of a run: its records, their writer and reader, and the folders that hold them."""
