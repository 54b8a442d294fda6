"""model=auto: several candidates in one job, and the best of them on validation."""
