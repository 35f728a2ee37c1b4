"""The kinds of distribution of a random op's output: what is possible, and how likely."""
