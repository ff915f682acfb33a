"""All contact with compilers, and the running of what they produce."""
