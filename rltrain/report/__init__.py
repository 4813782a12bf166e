"""`rltrain report`: runs grouped by their settings, on one HTML page."""
