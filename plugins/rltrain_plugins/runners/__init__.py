"""Runners: where experience comes from."""
