"""What runs, in which order and on which memory. Every device starts from this."""
