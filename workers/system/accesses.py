"""What a faulting access was: a read or a write, by its instruction, or the end of the stack."""

from workers.model.watchdog import Access

NEAR_STACK_BYTES = 2**20


def access_by(machine: str, instruction: int) -> Access:
    """For processors whose signal context need not tell. `instruction` is its first 4 bytes."""
    is_write = {"aarch64": _aarch64_writes, "riscv64": _riscv_writes}[machine](instruction)
    return "accessed" if is_write is None else "wrote" if is_write else "read"


def overflows_stack(address: int, stack_pointer: int, top: int) -> bool:
    """One large array moves the stack pointer far beyond the stack, before anything is touched."""
    return stack_pointer - NEAR_STACK_BYTES < address < top


def _aarch64_writes(word: int) -> bool | None:
    if word & 0x9E000000 == 0x84000000:  # SVE, whose stores are one of its four groups.
        return word >> 29 == 0b111
    if word & 0xFFFFFFE0 == 0xD50B7420:  # DC ZVA, with which `memset` clears whole lines.
        return True
    if word & 0x0A000000 != 0x08000000:  # No load or store.
        return None
    if word & 0x3B200C00 == 0x38200000:  # An atomic update.
        return True
    if word & 0x3B000000 == 0x18000000:  # A load relative to the program counter.
        return False
    if word & 0x3C000000 == 0x38000000:  # One integer register, which a load may sign-extend.
        return not word >> 22 & 3
    return not word >> 22 & 1


def _riscv_writes(word: int) -> bool | None:
    if word & 3 == 3:
        return {0x03: False, 0x07: False, 0x23: True, 0x27: True}.get(word & 0x7F)
    function = word >> 13 & 7  # A compressed one.
    return None if word & 1 or function in (0, 4) else function > 4
