"""The data of a case, made from its description and the seed alone."""
