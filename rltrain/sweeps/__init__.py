"""Sweeps on Hydra's launchers and sweepers."""
