"""The work of the steps that begin, ready and end a run."""
