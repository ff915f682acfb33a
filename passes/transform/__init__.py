"""Schedules as scripts of upstream's transform dialect, ours and the user's."""
