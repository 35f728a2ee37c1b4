"""The two ways in which an analysis ends without a bound."""


class UnusableReference(Exception):
    """A reference that no kernel can be compared with. The text tells its author what to do."""


class Opaque(Exception):
    """The function passes its values to code in which they cannot be followed."""
