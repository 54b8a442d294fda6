"""Metrics and the gate's comparison for several labels. No step here holds images x labels in memory."""
