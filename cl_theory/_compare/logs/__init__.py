"""The logs of other trainers, read as finished runs."""
