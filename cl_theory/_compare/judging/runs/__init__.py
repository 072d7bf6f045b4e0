"""The judging of finished runs, from any trainer."""
