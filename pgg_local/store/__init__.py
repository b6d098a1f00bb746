"""The run folder: manifest, journal and tables."""
