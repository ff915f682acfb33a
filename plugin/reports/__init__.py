"""What is written for people to read: the report, comparisons and scaling formulas."""
