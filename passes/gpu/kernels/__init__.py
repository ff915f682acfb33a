"""The one generator. It writes the gpu dialect, and knows no API."""
