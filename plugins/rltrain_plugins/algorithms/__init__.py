"""Algorithms: each is its networks, a loss and a schedule."""
