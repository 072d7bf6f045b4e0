"""Searching for a schedule of shares, by gradients through training."""
