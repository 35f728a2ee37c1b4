"""Orders a function's blocks so that lanes which part meet again as they would on a card.

The lanes at the earliest step run first. So a block must come after all that lead to it, and a
loop's exits after the whole loop. Any other order would be right too, but `activemask` shows it.
"""

import heapq
from collections.abc import Iterator

from workers.ptx.syntax import Body, Instruction

_ENDS = ("bra", "brx", "ret", "exit", "trap")


def ordered(body: Body, line: int) -> list[Instruction | str]:
    blocks = _blocks(body, line)
    number = {label: i for i, block in enumerate(blocks) if isinstance(label := block[0], str)}
    edges = [[number[t] for t in _targets(body, block) if t in number] for block in blocks]
    for index, block in enumerate(blocks):
        if _falls_through(block):
            edges[index].append(index + 1)
    order = _sorted(edges)
    statements: list[Instruction | str] = []
    for index, following in zip(order, [*order[1:], None], strict=True):
        statements += blocks[index]
        if _falls_through(blocks[index]) and following != index + 1:
            statements.append(Instruction("bra", (str(blocks[index + 1][0]),), None, line, ()))
    return statements


def _blocks(body: Body, line: int) -> list[list[Instruction | str]]:
    """Each begins with a label. Labels that only debuggers use are dropped."""
    wanted = set(_targets(body, body.statements))
    blocks: list[list[Instruction | str]] = [["@0"]]
    for statement in body.statements:
        if isinstance(statement, str):
            if statement in wanted:
                blocks.append([statement])
            continue
        blocks[-1].append(statement)
        if statement.name in _ENDS:
            blocks.append([f"@{len(blocks)}"])
    blocks[-1].append(Instruction("ret", (), None, line, ()))
    return blocks


def _targets(body: Body, statements: list[Instruction | str]) -> Iterator[str]:
    for each in statements:
        if isinstance(each, Instruction) and each.opcode.startswith(("bra", "brx")):
            for operand in each.operands:
                if isinstance(operand, str):
                    yield from body.jump_tables.get(operand, (operand,))


def _falls_through(block: list[Instruction | str]) -> bool:
    last = block[-1]
    return isinstance(last, str) or last.name not in _ENDS or last.guard is not None


def _sorted(edges: list[list[int]]) -> list[int]:
    """The blocks that can be reached, in an order that keeps to the source's where it may."""
    reached, back = _search(edges)
    after = {node: {t for t in edges[node] if (node, t) not in back} for node in reached}
    before: dict[int, list[int]] = {node: [] for node in reached}
    for node in reached:
        for target in edges[node]:
            before[target].append(node)
    latches: dict[int, set[int]] = {}
    for latch, header in back:
        latches.setdefault(header, set()).add(latch)
    for header, ends in latches.items():
        loop, waiting = {header}, list(ends)
        while waiting:
            if (node := waiting.pop()) not in loop:
                loop.add(node)
                waiting += before[node]
        exits = {t for node in loop for t in edges[node] if t not in loop and (node, t) not in back}
        for latch in ends:
            after[latch] |= exits
    needs = dict.fromkeys(reached, 0)
    for targets in after.values():
        for target in targets:
            needs[target] += 1
    order, ready = [], [0]
    while needs:
        node = heapq.heappop(ready) if ready else min(needs)  # A loop with two ways in.
        del needs[node]
        order.append(node)
        for target in after[node] & needs.keys():
            needs[target] -= 1
            if not needs[target]:
                heapq.heappush(ready, target)
    return order


def _search(edges: list[list[int]]) -> tuple[set[int], set[tuple[int, int]]]:
    """The blocks that can be reached, and the edges that close loops."""
    reached, path, back = {0}, {0: iter(edges[0])}, set()
    while path:
        node = next(reversed(path))
        target = next(path[node], None)
        if target is None:
            del path[node]
        elif target in path:
            back.add((node, target))
        elif target not in reached:
            reached.add(target)
            path[target] = iter(edges[target])
    return reached, back
