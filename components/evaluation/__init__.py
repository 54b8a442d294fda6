"""Scoring models on a dataset, for the gate and the report."""
