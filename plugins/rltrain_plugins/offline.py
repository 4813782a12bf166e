"""Registers the plugins of offline training."""
