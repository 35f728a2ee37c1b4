"""Translates the instructions that a `Rule` describes."""

from collections.abc import Callable, Mapping
from functools import cache

from workers.ptx.translate.emitter import CARRY, Emitter, Handler, Operands
from workers.ptx.translate.lanewise import Rule
from workers.ptx.translate.opcode import Opcode

RuleMaker = Callable[[Opcode], Rule | None]
"""Returns None if the opcode's types are another maker's."""


def by_rule(*tables: Mapping[str, RuleMaker]) -> dict[str, Handler]:
    @cache
    def rule_of(text: str) -> Rule:
        for table in tables:
            opcode = Opcode(text)
            if opcode.name in table and (found := table[opcode.name](opcode)) is not None:
                opcode.done()
                return found
        raise Opcode(text).unsupported()

    def handle(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
        rule = rule_of(opcode.text)
        opcode.left.clear()  # The rule has taken them.
        results, *sources = operands
        sources += [CARRY] * rule.reads_carry
        if len(sources) != len(rule.inputs):
            raise opcode.unsupported()
        inputs = [
            emitter.source(each, kind) for each, kind in zip(sources, rule.inputs, strict=True)
        ]
        outputs = emitter.targets(results) + [emitter.target(CARRY)] * rule.writes_carry
        if len(outputs) > len(rule.outputs):
            raise opcode.unsupported()
        if len(outputs) < len(rule.outputs):  # The second predicate of `setp` is optional.
            rule = rule._replace(outputs=rule.outputs[: len(outputs)])
        emitter.compute(rule, outputs, inputs)

    return {name: handle for table in tables for name in table}
