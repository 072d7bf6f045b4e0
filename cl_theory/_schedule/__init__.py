"""A curriculum as plain data, for other trainers. Importing this needs only NumPy."""
