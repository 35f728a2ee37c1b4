"""A back end that reports two GPUs of different models, and runs Python kernels on the host."""

from tests.support import plugin_files

CARDS_PLUGIN = {
    "cards.py": """
        from workers.backends.python import BACKEND as PYTHON
        from workers.model.device import Device

        class Cards(type(PYTHON)):
            name, suffixes, runs_on = "cards", (), ("cuda",)

            def find_devices(self, node):
                return [Device(node, "cuda", index, f"Card{index}", 2**30) for index in range(2)]

            def environment(self, device):
                return {"CARD": str(device.index)}

        BACKEND = Cards()
    """,
    **plugin_files("cards", cards="cards:BACKEND"),
}
