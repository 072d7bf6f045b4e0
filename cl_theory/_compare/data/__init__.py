"""From arrays or a table to the rows that each seed trains and tests on."""
