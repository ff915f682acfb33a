"""Plain data: problems, decisions, schedules and their space. No compiler is imported."""
