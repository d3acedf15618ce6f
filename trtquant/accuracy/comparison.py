"""Runs trtquant's version of a model and one reference on the same samples, and decides if they agree."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from trtquant.accuracy import limits as bounds
from trtquant.accuracy.block_checks import BlockChecks
from trtquant.accuracy.error_sums import ErrorSums
from trtquant.accuracy.layers import LayerChecks
from trtquant.accuracy.noise import Noise
from trtquant.accuracy.output_limits import DRAWS, Distances, ExpectedOutput, drawn_limits
from trtquant.accuracy.reference import OwnError, Reference
from trtquant.accuracy.result import CheckResult, ReferenceKind
from trtquant.accuracy.result_rows import OutputCheck
from trtquant.accuracy.samples import Sample
from trtquant.accuracy.subject import Outputs, Subject
from trtquant.core.errors import InputError, SimulationError, TrtQuantError, summary
from trtquant.core.logs import progress
from trtquant.core.wording import some

_DRAWS_ONCE_FAILED = 4
"""Once a sample has failed, later ones get fewer noise draws, to save time."""
_NOISY = 0.1
"""If rounding noise moves an output by more than this, a note warns that small faults can be missed."""


class ReferenceFailed(InputError):
    """The reference model raised an exception, so another reference may be tried."""


@dataclass(frozen=True)
class _CallResult:
    """The errors of one output for one sample, and the limits that were measured for that sample."""

    sample: str
    distances: Distances
    limits: Distances
    noise: float | None
    passes_zeros: bool
    """Whether the limits are so wide that an output of zeros would have passed too."""


@dataclass
class _Row:
    """One output at one shape, over all of the user's samples or over one made-up sample."""

    name: str
    shape: tuple[int, ...]
    sums: ErrorSums
    samples: list[Sample] = field(default_factory=list)
    verdicts: list[_CallResult] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.samples[0].name if len(self.samples) == 1 else f"{len(self.samples)} samples"


_Rows = dict[object, _Row]


@dataclass(frozen=True)
class Comparison:
    """All that a check needs apart from the reference, so that it can be run against more than one."""

    subject: Subject
    samples: list[Sample]
    """The user's samples, followed by the made-up ones."""
    overrides: dict[str, float]
    """The limits that the user gave."""
    logits: list[str]

    def against(self, reference: Reference) -> CheckResult:
        subject, notes = self.subject, list(reference.notes)
        layers = subject.layer_checks(reference)
        noise, draws = Noise(reference, subject.step, layers), DRAWS
        blocks = subject.block_checks(noise, self.overrides.get("block"))
        rows: _Rows = {}
        for sample in self.samples:
            if sample.is_made_up and (refusal := subject.refusal(sample)):
                notes.append(f"The {sample.name} shape was skipped, since the engine refuses it: {refusal}")
                continue
            progress.info("Comparing with the %s reference: %s", reference.kind, sample.name)
            if blocks:
                # Running a block again also runs its hooks again, and those may collect the model's outputs.
                self._expected(reference, sample, layers, blocks)
            expected = self._expected(reference, sample, None if blocks or sample.is_made_up else layers)
            actual = subject.run(sample)
            touched = self._add_to_rows(rows, sample, actual, expected)
            valid = {row.name: row for row in touched if actual[row.name].numel() and not row.sums.problem}
            verdicts = self._verdicts(noise, sample, {name: actual[name] for name in valid}, expected, draws)
            for name, verdict in verdicts.items():
                valid[name].verdicts.append(verdict)
                draws = _DRAWS_ONCE_FAILED if bounds.exceeded(verdict.distances, verdict.limits) else draws
            if sample.is_made_up and not blocks and any(self._judged(row, rows)[1] for row in touched):
                # A layer may be wrong at this shape only, so compare the layers here too.
                self._expected(reference, sample, layers)
        return self._result(rows, layers, blocks, reference.kind, notes)

    def _result(
        self,
        rows: _Rows,
        layers: LayerChecks,
        blocks: BlockChecks | None,
        kind: ReferenceKind,
        notes: list[str],
    ) -> CheckResult:
        judged = [self._judged(row, rows) for row in rows.values()]
        outputs = [output for output, _ in judged]
        checks = layers.results(outputs, self.overrides.get("layer")) if outputs else []
        failures = blocks.failures if blocks else []
        notes += blocks.notes if blocks else []
        for check in (check for check in checks if not check.passed):
            reasons = bounds.breaches(check, {"relative_l2": check.limit})
            failures += [f"Layer {check.name}: {reason}." for reason in reasons]
        failures += [failure for _, found in judged for failure in found]
        for name in self.overrides:
            if name not in bounds.PARTS and all(getattr(o, name) is None and not o.problem for o in outputs):
                failures.append(f"The limit {name} was given, but no output has that figure.")
        untested = layers.got_only_zeros
        if not any(row.sums.mean_square or row.sums.problem for row in rows.values()):
            failures.append("Nothing was compared: the reference's outputs are empty or all zero.")
        elif untested and len(untested) == len(checks):
            failures.append("Nothing was compared: every layer got only zeros. Give real inputs.")
        elif untested:
            notes.append(f"{some(untested)}: got only zeros, so the weight is untested. Give real inputs.")
        if not failures and not blocks and self._passes_zeros(list(rows.values())):
            failures.append(
                "Nothing was compared: rounding alone moves the reference so far that outputs of zeros would "
                "pass. Give more real inputs, or set the limit relative_l2."
            )
        if noisy := [output for output in outputs if (output.noise or 0) > _NOISY]:
            notes.append(
                f"{some(list(dict.fromkeys(output.name for output in noisy)))}: rounding alone moves the "
                f"reference by up to {max(output.noise or 0 for output in noisy):.0%}, so only the "
                f"comparison of {'blocks and ' if blocks else ''}layers can find a small fault."
            )
        widest = _widest([output.limits for output in outputs])
        measured = {name: widest[name] for name in ("relative_l2", "equal") if name in widest}
        return CheckResult(
            model=self.subject.name,
            target=self.subject.target,
            ran_on=self.subject.ran_on,
            reference=kind,
            limits=measured | self.overrides,
            outputs=tuple(outputs),
            layers=tuple(checks),
            blocks=blocks.results(checks) if blocks else (),
            plans=self.subject.plans,
            failures=tuple(failures),
            notes=tuple(notes),
        )

    def _passes_zeros(self, rows: list[_Row]) -> bool:
        """Whether outputs of zeros would have passed everywhere, which makes the check meaningless.

        Very small outputs are exempt on the simulator, because a few values may be near zero by chance and
        the layer checks still test the network. They are not exempt on an engine, which only the outputs
        test.
        """
        count = sum(row.sums.count for row in rows)
        is_few = self.subject.ran_on == "simulator" and count < bounds.FEW_VALUES
        passes_zeros = all(verdict.passes_zeros for row in rows for verdict in row.verdicts)
        return passes_zeros and not is_few and not self.overrides.keys() & {"relative_l2", "equal"}

    def _add_to_rows(self, rows: _Rows, sample: Sample, actual: Outputs, expected: Outputs) -> list[_Row]:
        touched = []
        for name, x in actual.items():
            new = _Row(name, tuple(x.shape), ErrorSums(logits=name in self.logits))
            touched.append(row := rows.setdefault((sample.group, name, new.shape), new))
            row.sums.add(x, expected.get(name))
            row.samples.append(sample)
        return touched

    def _verdicts(
        self, noise: Noise, sample: Sample, actual: Outputs, expected: Outputs, draws: int
    ) -> dict[str, _CallResult]:
        def draw(seed: int) -> Outputs:
            with _blaming_reference(noise.reference, sample):
                return self.subject.outputs(noise.draw(sample, seed))

        outputs = {n: ExpectedOutput(expected[n], logits=n in self.logits, step=noise.step) for n in actual}
        distances = {name: output.distances(actual[name]) for name, output in outputs.items()}
        limits = drawn_limits(outputs, distances, draw, draws, self.overrides)
        return {
            name: _CallResult(sample.name, distances[name], limits[name], output.noise, output.passes_zeros)
            for name, output in outputs.items()
        }

    def _judged(self, row: _Row, rows: _Rows) -> tuple[OutputCheck, list[str]]:
        """Returns a row's figures, and a message for each failure.

        The user's limits apply to all of the row's samples together, and the measured limits to each sample.
        A made-up shape may have only a few values, which can be near zero by chance. Its relative error is
        then taken against the magnitude that this output has for the user's samples.
        """
        usual, is_made_up = next(o for o in rows.values() if o.name == row.name), row.samples[0].is_made_up
        is_few = is_made_up and row.sums.count < bounds.FEW_VALUES
        found = row.sums.figures(usual.sums.mean_square if is_few else 0.0)
        verdicts = [] if found.problem else row.verdicts
        worst = _widest([verdict.distances for verdict in verdicts])
        figures: dict[str, Any] = vars(found) | {name: worst.get(name) for name in bounds.SCALED_ERRORS}
        skipped = (*bounds.PARTS, *bounds.AGREEMENTS) if is_made_up else bounds.PARTS
        given = {name: limit for name, limit in self.overrides.items() if name not in skipped}
        output = OutputCheck(
            name=row.name,
            sample=row.label,
            shape=row.shape,
            passed=True,
            noise=max((v.noise for v in verdicts if v.noise is not None), default=None),
            limits=_widest([verdict.limits for verdict in verdicts]) | given,
            **figures,
        )
        reasons = [(row.label, bounds.breaches(output, given))]
        reasons += [(v.sample, bounds.exceeded(v.distances, v.limits)) for v in verdicts]
        failures = [f"Output {row.name} ({label}): {'; '.join(parts)}." for label, parts in reasons if parts]
        return dataclasses.replace(output, passed=not failures), failures

    def _expected(
        self, reference: Reference, sample: Sample, *parts: BlockChecks | LayerChecks | None
    ) -> Outputs:
        """Runs the reference. Each of ``parts`` makes its comparisons during that run."""
        with ExitStack() as stack:
            for checks in filter(None, parts):
                stack.enter_context(checks.watching(sample))
            with _blaming_reference(reference, sample):
                return self.subject.outputs(reference(sample))


@contextmanager
def _blaming_reference(reference: Reference, sample: Sample) -> Iterator[None]:
    try:
        yield
    except (SimulationError, MemoryError):
        raise
    except OwnError as error:
        raise error.cause from error.cause.__cause__
    except Exception as error:  # The model's own code and its library can raise anything.
        cause = str(error) if isinstance(error, TrtQuantError) else summary(error)
        advice = " The engine takes that shape, so narrow its range, or give a sample of that shape."
        raise ReferenceFailed(
            f'The {reference.kind} reference fails on "{sample.name}" ({cause}).'
            + (advice if sample.is_made_up else "")
        ) from error


def _widest(many: list[Distances]) -> Distances:
    """For each figure, the worst of its values, which is also the widest if they are limits."""
    names = dict.fromkeys(name for one in many for name in one)
    return {n: (min if n in bounds.MINIMUMS else max)(one[n] for one in many if n in one) for n in names}
