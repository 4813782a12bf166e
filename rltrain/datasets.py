"""Reads logged episodes through the `dataset` plugins."""
