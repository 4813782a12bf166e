"""Estimates a policy's value from logged steps, with no env."""
