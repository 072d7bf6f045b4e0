"""The arms of a study, for a linear model, a network or trees."""
