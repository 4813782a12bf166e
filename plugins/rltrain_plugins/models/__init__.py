"""Models: the layers that algorithms build their networks from."""
