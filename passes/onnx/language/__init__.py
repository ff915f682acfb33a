"""The small tensor language in which the operators are written. It folds, or else emits linalg."""
