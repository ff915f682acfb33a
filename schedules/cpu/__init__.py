"""The CPU: its description, its registers, and what code costs on it."""
