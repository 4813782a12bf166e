"""Loggers: where the rows of metrics go."""
