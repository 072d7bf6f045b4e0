"""Text files as a task: documents, their tokens, and the rows that those are packed into."""
