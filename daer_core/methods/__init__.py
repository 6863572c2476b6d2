"""Ways to score seeds. A higher score is rejected first."""
