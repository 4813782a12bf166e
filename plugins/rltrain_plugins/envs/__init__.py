"""Env sources, and the adapters that batch their envs."""
