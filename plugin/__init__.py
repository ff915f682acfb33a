"""What users touch: the API, the command line, passes and importers."""
