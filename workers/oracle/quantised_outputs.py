"""Judges quantised outputs, and says in a format's own terms where a failure lies."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from workers.formats import wording
from workers.formats.judging import Judge
from workers.model.dtypes import Array
from workers.model.result import Failed, Failure, Sample
from workers.oracle.mismatch import MAX_SAMPLES, draw_map, unravel
from workers.oracle.quantised_data import StoredData


def check_quantised(case_data: StoredData, name: str, outputs: Mapping[str, Array]) -> Array:
    """Returns a mask of the elements that were left open. Raises `Failed`."""
    tensors = {**case_data.inputs, **outputs}
    for part in case_data.op.formats[name].parts:
        if name + part.suffix not in tensors:
            message = (
                f"`args` does not pass {name + part.suffix}, without which {name} has no value"
            )
            raise Failed(Failure("launch", "arguments", message), "error")
    got = case_data.unpacked(name, tensors)
    judge = Judge(got, *case_data.before_quantising(name), case_data.conventions)
    if (wrong := judge.wrong_field()) is None:
        return judge.open
    count = wrong.elements.size
    samples = tuple(
        Sample(
            unravel(int(wrong.elements[at]), got.shape),
            f"{'RMS error' if wrong.cause == 'loss' else wrong.field.name} = "
            + wording.number(wrong.got[at]),
            wording.number(wrong.expected[at]),
            f"{wrong.unrounded[at]:.3g}" if wrong.cause == "loss" else "0",
            wording.circumstances(judge, wrong, at),
        )
        for at in np.linspace(0, count - 1, min(MAX_SAMPLES, count)).astype(int).tolist()
    )
    message, pattern = wording.sentence(judge, name, wrong), wording.pattern(judge, wrong)
    drawing = draw_map(wrong.elements, got.shape) if wrong.cause == "code" else ()
    raise Failed(Failure("value", wrong.cause, message, name, samples, pattern, drawing))


def with_fields(failure: Failure, case_data: StoredData, outputs: Mapping[str, Array]) -> Failure:
    """Adds the code and scales behind each wrong element, if the op maps one to one."""
    decoded, output = case_data.decoded, failure.tensor or ""
    if len(decoded.inputs) > 1 or output not in decoded.expected or not failure.samples:
        return failure
    shape = decoded.geometry.own_shapes[output]
    for name, tensor in decoded.quantised.items():
        if decoded.geometry.own_shapes[name] != shape:
            continue
        positions = [int(np.ravel_multi_index(each.index, shape)) for each in failure.samples]
        samples = tuple(
            replace(sample, inputs=wording.fields_at(tensor, position))
            for sample, position in zip(failure.samples, positions, strict=True)
        )
        source = wording.element_name(tensor, name, positions[0])
        message = f"{failure.message}; {source} has {wording.listed(samples[0].inputs)}"
        pattern = failure.pattern
        if wording.is_reordering(
            outputs[output].astype(np.float64), decoded.expected[output].value
        ):
            pattern = "the right values, in another order"
        return replace(failure, message=message, samples=samples, pattern=pattern)
    return failure
