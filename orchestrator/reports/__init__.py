"""Reporters. Each is a `Listener` of the run's events, and knows nothing of how cases run."""
