"""`bench` and `tune`, which run cases in a session as `run` does, and time those that pass."""
