"""The families of ops. They import SciPy only inside functions, to keep start-up short."""
