"""Sweeps on Hydra's launchers and sweepers. The process that launches one never imports torch for that."""
