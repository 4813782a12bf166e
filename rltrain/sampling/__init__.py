"""The stepping loop, written once for every runner and for evaluation."""
