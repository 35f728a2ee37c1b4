"""The definitions of FlashInfer-Bench and SOL-ExecBench, with their workloads.

A definition declares its axes, shapes and dtypes, so `findings` takes the place of inference: it
runs the reference only to learn the valid integers, the shapes worth trying, and their cost.
"""
