"""From the arms' errors to a verdict, its reasons and their intervals."""
