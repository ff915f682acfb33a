"""What earlier runs have learned: a ranking of schedules that needs no measurement."""
