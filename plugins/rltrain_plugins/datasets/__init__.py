"""Readers of logged steps, one for each format."""
