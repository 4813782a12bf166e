"""The columnar layout of experience, and episode objects that view it."""
