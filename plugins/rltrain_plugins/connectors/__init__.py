"""Connectors: what a policy sees and learns from."""
