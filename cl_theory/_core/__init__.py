"""Arrays, pytrees, losses and checks. Nothing here knows of tasks, files or devices."""
