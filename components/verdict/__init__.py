"""From models' answers to metrics and the gate's verdict. Pure functions."""
