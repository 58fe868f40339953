"""The process that samples a run. It is launched, never imported by the rest of nbguard."""
