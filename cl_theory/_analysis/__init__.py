"""What a sweep's numbers say: intervals over seeds, and the diagnosis."""
