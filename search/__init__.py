"""The tuner, its strategies and models, and the record store. No compiler is imported."""
