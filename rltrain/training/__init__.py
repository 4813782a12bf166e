"""A run in progress: its parts, its loop, and what falls due."""
