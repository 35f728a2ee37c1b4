"""The compute capabilities of NVIDIA's cards, apart from the bindings, which may be absent."""

ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
