"""Runs the cases of one build in this process. To survive a crash, run it in a child."""

import math
import time
from copy import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from workers.backends import find_backend
from workers.backends.arguments import takes_strides
from workers.backends.base import BuildRequest, NativeProgram, Timer
from workers.cases.budgets import require_affordable
from workers.cases.matrix import Matrix, directions_of
from workers.cases.scope import case_scope, why_left_out, xfail_rules
from workers.launch.arrays import ArrayCaller
from workers.launch.caller import Caller, LaunchRequest
from workers.launch.native import NativeCaller
from workers.launch.stopwatch import Stopwatch
from workers.model.case import Case, Variant
from workers.model.device import Device, memory_text
from workers.model.dtypes import Array
from workers.model.expressions import DoesNotFitError, ExpressionError, Names
from workers.model.job import Settings
from workers.model.kernel import Kernel
from workers.model.result import (
    CaseEnded,
    DeviceAsserted,
    DeviceLost,
    Failed,
    Failure,
    Result,
    Skipped,
    Verdict,
)
from workers.model.watchdog import BUILD_SECONDS, REFERENCE_SECONDS, Phase, Watchdog
from workers.ops.signature import Geometry, ShapeError
from workers.oracle.apart import ReferenceProcess, RemoteGenerator
from workers.oracle.case_data import CaseData, rows_per_piece
from workers.oracle.custom_checks import CustomCheck
from workers.oracle.generator import InputGenerator, ReferenceCache
from workers.oracle.outputs import Accuracy
from workers.runner.case_run import PADDED, CaseRun, judged_timer
from workers.runner.configurations import ConfigurationSweep
from workers.runner.gaming import LibraryWatch
from workers.runner.known_elements import KnownElements, KnownFailure
from workers.runner.same_as import other_device, other_variant, plainest, require_in_domain
from workers.runner.unlaunched import Unlaunched

NOTHING_TO_JUDGE = "the op leaves every value of this case open; it did not crash or hang"
BOUND_TOO_WIDE = "the error bound is so wide that zeros would meet it, or a wrong scale"
ALWAYS_FITS = 2**20
"""Cases whose tensors have fewer elements skip the memory estimate."""
STORED_COPIES = 3
"""Copies of a tensor in its own dtype: as generated, in its arena, and read back."""
WIDE_COPIES = 5
"""Copies in the reference's type: its values and temporaries, and the bound."""
LIVE_INTERMEDIATES = 2
_UNWATCHED = Watchdog()
_PASSED = Verdict("pass")


class Drawn(NamedTuple):
    """A case's data, if it was made before the case's turn, and how long that took."""

    data: CaseData
    seconds: float


class Runner:
    def __init__(
        self,
        kernel: Kernel,
        variant: Variant,
        device: Device,
        settings: Settings,
        watch: Watchdog = _UNWATCHED,
        matrix: Matrix | None = None,
        references: ReferenceCache | None = None,
        may_fork: bool = False,
        coverage: Path | None = None,
    ) -> None:
        """Builds the kernel. Raises `Failed` or `Skipped`.

        With `may_fork`, a `reference` runs in a process of its own.
        """
        self.variant, self.device, self.settings, self._watch = variant, device, settings, watch
        watch.enter(Phase.BUILD, BUILD_SECONDS)
        self.matrix = Matrix(kernel, variant, settings.effort) if matrix is None else matrix
        self.op, self._backend = self.matrix.op, find_backend(kernel.backend)
        self._apart: ReferenceProcess | None = None
        self._libraries: LibraryWatch | None = None
        if kernel.function and self._backend.convention == "array":
            if may_fork and self._backend.forkable:
                self._apart = ReferenceProcess(kernel, variant, self.op, settings.seed, references)
            self._libraries = LibraryWatch()
        self._checks = [CustomCheck(kernel.files, name, self.op) for name in kernel.checks]
        checked = self._checked(kernel, settings)
        request = BuildRequest(checked, variant, self.op, device, watch, settings.effort, coverage)
        self.program = self._backend.build(request)
        state = None if isinstance(self.program, NativeProgram) else self.program.configurations
        self._sweep = state and ConfigurationSweep(self.matrix, state, self._is_supported)
        self._shaped: tuple[Case, Geometry] | None = None
        self._adopt(kernel, references)
        self._ulps_used: float | None = None
        self._other: Runner | CaseEnded | None = None
        """Of the kernel that `same_as` names, or why there is none."""
        if other := kernel.same_as:
            try:
                build = other_variant(other, variant), other_device(kernel, other, device)
                self._other = Runner(other, *build, settings, watch)
            except CaseEnded as ended:
                self._other = ended

    def _checked(self, kernel: Kernel, settings: Settings) -> Kernel:
        """The kernel to build, once it is known that each custom check has cases to run on."""
        directions = self.matrix.planned_directions()
        if any(check.directions.isdisjoint(directions) for check in self._checks):
            for variant in kernel.variants:  # An integer variant has no backward, for example.
                directions |= Matrix(kernel, variant, settings.effort).planned_directions()
        for check in self._checks:
            check.require_cases(directions)
        if any(check.directions == {"backward"} for check in self._checks):
            # As if the suite named it, so that a gradient which autodiff lacks is not a skip.
            return replace(kernel, axes=replace(kernel.axes, directions=tuple(sorted(directions))))
        return kernel

    def _adopt(self, kernel: Kernel, references: ReferenceCache | None = None) -> None:
        if not self.device.flushes.isdisjoint(self.variant.dtypes.values()):
            kernel = replace(kernel, numerics=replace(kernel.numerics, subnormals="flush"))
        self.kernel = kernel
        about = kernel, self.variant, self.op, self.settings.seed
        self._generator = (
            RemoteGenerator(*about, self._apart)
            if self._apart
            else InputGenerator(*about, references)
        )
        self._unlaunched = Unlaunched(self.matrix)
        self._caller: Caller
        if isinstance(self.program, NativeProgram):
            self._caller = NativeCaller(kernel, self.variant, self.op, self.program, self._watch)
        else:
            self._caller = ArrayCaller(kernel, self.variant, self.op, self.program, self._watch)

    def with_contract(self, kernel: Kernel) -> "Runner":
        """The same build, judged under the memory and numerics keys of `kernel`."""
        other = copy(self)
        other._adopt(kernel)
        return other

    def run(self, case: Case, index: int = -1, drawn: Drawn | None = None) -> Result:
        """Launches and judges a case. Of `CaseEnded`, only `DeviceLost` gets out."""
        started = time.perf_counter() - (drawn.seconds if drawn else 0)
        self._watch.enter(Phase.REFERENCE, REFERENCE_SECONDS)
        accuracy, verdict, expected = Accuracy(), _PASSED, None
        self._caller.launches = self._ulps_used = None
        try:
            accuracy = self._judge(case, index, drawn)
            if reason := self._why_no_pass(case, accuracy):
                verdict = Verdict("skip", note=reason)
            elif accuracy.estimate:
                verdict = Verdict("pass", note=accuracy.estimate)
        except DeviceLost:
            raise
        except CaseEnded as ended:
            verdict = ended.verdict
            expected = ended.expected if isinstance(ended, KnownFailure) else None
        except (DoesNotFitError, ShapeError) as error:
            verdict = Verdict("skip", note=str(error))
        except ExpressionError as error:
            verdict = Verdict("error", Failure("launch", "arguments", str(error)))
        except MemoryError:
            verdict = Verdict("skip", note="there is not enough free memory for its tensors")
        result = verdict.result(case, index, self.matrix.id(case), time.perf_counter() - started)
        result.bound_used, result.unjudged = accuracy.bound_used, accuracy.unjudged
        if accuracy.unjudged:
            result.judged, result.too_wide = accuracy.judged, accuracy.too_wide
        result.expected, result.ulps_used = expected, self._ulps_used
        result.launches = self._caller.launches.count if self._caller.launches else None
        if result.failure and not result.failure.build_dir:
            result.failure = replace(result.failure, build_dir=self.program.build_dir)
        return result

    @np.errstate(all="ignore")
    def case_data(self, case: Case) -> CaseData:
        """Raises `Skipped` or `ShapeError`."""
        return self._generate(case)

    def early_data(self, case: Case, most_work: int) -> CaseData | None:
        """The data of a small case, if it may be drawn while another case is in flight.

        A user's reference may crash or hang, which must be blamed on its own case.
        """
        if not self._caller.is_native or self.kernel.function or ":" in self.kernel.op:
            return None
        is_small = self.op.work(self._geometry(case), case.attrs) <= most_work
        return self.case_data(case) if is_small else None

    def launch(self, case: Case) -> dict[str, Array]:
        """The outputs of one launch, with no check on their values. Raises `CaseEnded`."""
        case_data = self.case_data(case)
        return self._caller.launch(
            LaunchRequest(case_data, PADDED, "forward", case_data.inputs, case_data.random)
        )

    def timer(self, case: Case, stopwatch: Stopwatch) -> Timer:
        if self.device.emulator:
            raise Skipped("an emulated kernel is never timed")
        draws = (case, replace(case, draw=case.draw + 1))
        return judged_timer([self._case_run(self.case_data(each)) for each in draws], stopwatch)

    def given(self, case_data: CaseData) -> dict[str, Array]:
        """The inputs, and for a backward launch what a forward one has just saved for it."""
        case_run = self._case_run(case_data)
        case_run.prepare()
        return case_run.given

    def _geometry(self, case: Case) -> Geometry:
        last = self._shaped
        if last is None or last[0].shape is not case.shape or last[0].attrs is not case.attrs:
            last = self._shaped = case, self.op.geometry(case.shape, case.attrs)
        return last[1]

    def _generate(self, case: Case) -> CaseData:
        geometry = self._geometry(case)
        self._require_memory(case, geometry)
        if self.kernel.function and self.kernel.axes.shapes is None:
            require_affordable(self.kernel.function, case, self.settings.effort)
        try:
            return self._generator.generate(case, geometry)
        except (Skipped, MemoryError):
            raise
        except Exception as error:
            if not self.matrix.is_guess(case):
                raise
            # What a function itself refuses is a skip already, so the fault may well be ours.
            lack = "no bound was found" if self.op.spec else "the op is not defined"
            raise Skipped(f"{lack} here: {error}") from None

    def _case_run(self, case_data: CaseData) -> CaseRun:
        others = self.other_outputs if self._other else None
        return CaseRun(case_data, self._caller, self._checks, self.settings, self._known, others)

    def other_outputs(self, case_data: CaseData) -> dict[str, Array]:
        """What the kernel that `same_as` names gives for this case. Raises `CaseEnded`."""
        assert self._other and self.kernel.same_as
        about = f"`{self.kernel.same_as.name}`, which `same_as` names,"
        try:
            if isinstance(self._other, CaseEnded):
                raise self._other.with_traceback(None)
            return self._other._outputs_for(plainest(case_data))
        except DeviceLost:
            raise
        except Failed as failed:
            if failed.status == "error" and case_data.may_be_refused:
                return {}
            message = f"{about} fails: {failed}"
            failure = Failure(None, "same_as_fails", message, output=failed.failure.output)
            raise Failed(failure, "error") from None
        except (Skipped, DoesNotFitError) as reason:
            raise Skipped(f"it is within its bound, but {about} does not run: {reason}") from None

    def _outputs_for(self, case_data: CaseData) -> dict[str, Array]:
        """One unjudged launch on another kernel's case. Empty in a direction that it lacks."""
        case = case_data.case
        if case.direction not in directions_of(self.kernel, self.variant, self.op):
            return {}
        self._require_support(case)
        require_in_domain(self.kernel, case_data)
        given = self.given(case_data)
        return self._caller.launch(
            LaunchRequest(case_data, PADDED, case.direction, given, case_data.random)
        )

    def _scope(self, case: Case) -> Names:
        about = self.kernel, self.variant, self.op, case, self.device
        return case_scope(*about, lambda case: self._generate(case).inputs)

    def _known(self, case_data: CaseData) -> KnownElements | None:
        if not any(rule.elements for rule in self.kernel.xfail):
            return None
        scope = self._scope(case_data.case)
        covering = xfail_rules(self.kernel, self.op, case_data.case, scope)
        return KnownElements(case_data, [rule for rule, _ in covering if rule.elements], scope)

    @np.errstate(all="ignore")
    def _judge(self, case: Case, index: int, drawn: Drawn | None) -> Accuracy:
        self._require_support(case)
        if self.device.apparent_kind != "cpu" and isinstance(self.program, NativeProgram):
            self.program.admit(self.matrix.work(case))
        case_data = drawn.data if drawn else self._generate(case)
        case_run = self._case_run(case_data)
        try:
            try:
                verdict = self._sweep.judge(index, case_run.run) if self._sweep else case_run.run()
            finally:
                self._ulps_used = case_run.ulps_used
                if self._libraries:
                    self._libraries.check()
        except DeviceAsserted as asserted:
            if case_data.may_be_refused and not self._caller.is_native:
                asserted.refusal = f"the op is not defined here, and {asserted}"
            raise
        except Failed as failed:
            is_kernels = failed.failure.check not in (None, "custom")
            is_refusal = failed.status == "error" and is_kernels and not self._caller.is_native
            if is_refusal and case_data.may_be_refused:
                raise Skipped(f"the op is not defined here, and {failed}") from None
            raise
        if self._why_no_pass(case, verdict) == NOTHING_TO_JUDGE:
            return verdict  # A wrapper need not launch a kernel where the op is undefined.
        seen = self._caller.launches
        if seen and not seen.used and not self._caller.is_native:
            self._unlaunched.judge(case, seen, self._reaches_kernel)
        return verdict

    def _why_no_pass(self, case: Case, accuracy: Accuracy) -> str | None:
        """Why a case in which no check failed shows nothing. The suite's own checks count."""
        if accuracy.judged or not accuracy.unjudged:
            return None
        if not accuracy.too_wide:
            return NOTHING_TO_JUDGE if case.golden is None else None
        is_checked = any(case.direction in check.directions for check in self._checks)
        return None if is_checked and case.golden is None else BOUND_TOO_WIDE

    def _reaches_kernel(self, case: Case, stop_at_first: bool) -> bool:
        assert not isinstance(self.program, NativeProgram)
        caller = ArrayCaller(self.kernel, self.variant, self.op, self.program, self._watch)
        is_conclusive = stop_at_first
        try:
            self._require_support(case)
            case_run = self._case_run(self._generate(case))
            case_run.caller = caller
            case_run.prepare()
            caller.stop_at_first = stop_at_first
            case_data = case_run.case_data
            caller.launch(
                LaunchRequest(case_data, PADDED, case.direction, case_run.given, case_data.random)
            )
        except DeviceLost:
            raise
        except Failed:  # That case has its own failure, which says more.
            is_conclusive = True
        except (Skipped, ExpressionError, ShapeError, MemoryError):
            pass
        seen = caller.launches
        return bool(seen and (seen.used or (seen.begun and is_conclusive)))

    def _is_supported(self, case: Case) -> bool:
        try:
            self._require_support(case)
        except (Skipped, ExpressionError, ShapeError):
            return False
        return True

    def _require_support(self, case: Case) -> None:
        kernel = self.kernel
        if (kernel.where or kernel.skip) and (reason := why_left_out(kernel, self._scope(case))):
            raise Skipped(reason)
        if case.layout == "contiguous":
            return
        if case.layout not in self._backend.layouts:
            raise Skipped(f"the {kernel.backend} back end has no {case.layout} layout")
        if self._caller.is_native and case.layout != "offset" and not takes_strides(kernel):
            raise Skipped(f"the {case.layout} layout needs strides in `args`")
        if case.layout == "far" and not self.program.takes_far:
            raise Skipped("the far layout needs a device that works in the host's memory")

    def _require_memory(self, case: Case, geometry: Geometry) -> None:
        peak = self.op.peak(geometry)
        if max(geometry.largest, peak) < ALWAYS_FITS:
            return
        dtypes, primal_of = self._generator.dtypes, self.op.primal_of
        names = [n for n in geometry.shapes if case.direction == "backward" or n not in primal_of]
        counts = {name: math.prod(geometry.shapes[name]) for name in names}
        stored = sum(count * dtypes[name].size for name, count in counts.items())
        on_host = STORED_COPIES * stored
        if rows_per_piece(self.op, case, geometry) is None:
            wide = sum(counts.values()) + LIVE_INTERMEDIATES * peak
            on_host += WIDE_COPIES * wide * self._generator.precision.wide.itemsize
        needs = [(on_host, self.device.host_share, "a worker")]
        if self.device.kind != "cpu":
            needs.insert(0, (stored, self.device.memory, "the device"))
        for need, limit, whose in needs:
            if need > limit:
                raise Skipped(
                    f"its tensors take {memory_text(stored)}, so the case needs "
                    f"{memory_text(need)} of memory; {whose} has {memory_text(limit)}"
                )
