"""Writers of a run's output files, one module per format (docs/formats.md)."""
