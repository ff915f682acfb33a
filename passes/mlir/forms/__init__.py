"""Brings the forms that other pipelines write into those that the reader knows."""
