"""The checks that a case must pass, written once for every back end."""
