"""Models of a schedule's time that only the study and its rivals use."""
