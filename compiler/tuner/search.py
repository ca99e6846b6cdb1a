"""Finds the rows that a source needs, and builds and runs the contests for them."""

import itertools
import math
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from quiree.compiler.building import build_all
from quiree.compiler.bundling import Compiled
from quiree.compiler.entries import Source
from quiree.compiler.tuner.contests import Candidate, Contest, scores, winner
from quiree.compiler.tuner.outcomes import Outcome, in_words, new_rows, save
from quiree.compiler.tuner.workloads import Generated, generate, with_rows, workloads_of
from quiree.compiler.tuning_files import merge_into, merged, rows_in
from quiree.runtime import outputs
from quiree.runtime.bench import Settings, bench_bundle
from quiree.runtime.bench_results import Results
from quiree.runtime.bundle import Bundle
from quiree.runtime.errors import ArgumentError, CompileError, TargetError, unknown_name
from quiree.runtime.parity import Progress
from quiree.targets import store
from quiree.targets.tuning import CANDIDATES, Question, Row, Setting, Table
from quiree.targets.variant import Variant

# How long each candidate is timed on each workload.
SECONDS = 0.1


@dataclass(frozen=True)
class Reach:
    """Which calls a row serves. By default, only those with the very facts that it was timed on."""

    # Facts that rows leave out. Calls that differ only in these are timed together.
    any: Sequence[str] = ()
    # A size. A row also serves the smaller ones down to the next row, and the largest serves all above it.
    up_to: str | None = None


@dataclass(eq=False)
class Subject:
    """One row to be found, and the workloads that it bears on."""

    outcome: Outcome
    workloads: list[Source] = field(default_factory=list)
    tried: list[dict[str, Setting]] = field(default_factory=list)


class Search:
    def __init__(
        self,
        sources: Sequence[Source],
        variant: Variant,
        file: Path,
        reach: Reach,
        seconds: float,
        progress: Progress,
    ) -> None:
        self._start, self._seconds, self._progress = time.monotonic(), seconds, progress
        self._variant, self._file, self._earlier = variant, file, rows_in(file)
        self._generated: dict[tuple[str, bytes], Generated] = {}
        self.notes: list[str] = []
        asked = []
        for workload in workloads_of(sources, variant, self.notes):
            self._report(f"reading {workload.name}")
            questions = self._generate(workload, self._earlier).asked
            asked += [(question, workload) for question in questions if question.kernel in CANDIDATES]
        if not asked:
            raise TargetError(
                f"there is nothing to tune: no kernel of this source has settings on {variant.name}"
            )
        self._subjects = _subjects(asked, variant, reach)

    @property
    def outcomes(self) -> list[Outcome]:
        return [subject.outcome for subject in self._subjects]

    def run_here(self, target: str) -> None:
        """Tries one setting at a time, and after a win the others again. Each win is saved at once."""
        merge_into(self._file, [])
        lists = [
            [(subject, name) for name in CANDIDATES[subject.outcome.row.kernel]] for subject in self._subjects
        ]
        turns, last_turn = deque(filter(None, itertools.chain(*itertools.zip_longest(*lists)))), 0.0
        while turns and self._left() > last_turn:
            (subject, name), left = turns.popleft(), self._left()
            declared = CANDIDATES[subject.outcome.row.kernel]
            changes = ({name: value} for value in declared[name])
            contest, sources = self._contest(subject, changes, until=0)
            if contest.candidates and self._hold(subject, contest, sources, target):
                turns.extend([(subject, n) for n in declared if n != name and (subject, n) not in turns])
            last_turn = left - self._left()
        if turns or self._left() < 0:
            self.notes.append("the budget ended before every setting had been tried")

    def for_elsewhere(self) -> tuple[list[Contest], Compiled]:
        """Each single change, then as many mixtures, since no second round will combine the winners."""
        contests: list[Contest] = []
        sources: list[Source] = []
        for done, subject in enumerate(self._subjects):
            # IREE then takes about twice as long as generating the kernels does.
            left = self._left()
            share = (left - self._seconds * 2 / 3) / (len(self._subjects) - done)
            contest, its_sources = self._contest(
                subject, _changes(subject.outcome.row.kernel), until=left - share
            )
            contests.append(contest)
            sources += its_sources
        compiled = self._compile(list(zip(self._subjects, contests, strict=True)), sources)
        if compiled is None:
            raise TargetError("there is no candidate: no other setting gives new code that compiles")
        return contests, compiled

    def _left(self) -> float:
        return self._start + self._seconds - time.monotonic()

    def _report(self, step: str) -> None:
        total = math.ceil(self._seconds)
        self._progress(step, min(int(time.monotonic() - self._start), total), total)

    def _generate(self, workload: Source, rows: Sequence[Row]) -> Generated:
        key = workload.name, msgspec.json.encode(list(rows))
        if key not in self._generated:
            self._generated[key] = generate(workload.program, self._variant, Table(rows, str(self._file)))
        return self._generated[key]

    def _contest(
        self, subject: Subject, changes: Iterable[dict[str, Setting]], until: float
    ) -> tuple[Contest, list[Source]]:
        """Of the changes that give new code: the first, and more while over `until` seconds are left."""
        row, in_force = subject.outcome.row, merged(self._earlier, new_rows(self.outcomes))
        workloads = {workload.name: workload for workload in subject.workloads}
        controls = {name: self._generate(workload, in_force) for name, workload in workloads.items()}
        codes = [[code.digest for code in controls.values()]]
        candidates: list[Candidate] = []
        sources: list[Source] = []

        def entry(name: str, label: str, rows: Sequence[Row]) -> Source:
            # The digest keeps one bundle's timings from being read as another's.
            digest = store.key_of(
                msgspec.json.encode([row, rows]).decode(), self._generate(workloads[name], rows).digest
            )
            return with_rows(workloads[name], f"{name} {row.kernel} {label} {digest[:8]}", rows)

        for change in changes:
            offered = msgspec.structs.replace(row, settings=row.settings | change)
            if offered.settings in subject.tried or (candidates and self._left() < until):
                continue
            subject.tried.append(offered.settings)
            self._report(f"{row.kernel} at {subject.outcome.calls}: trying {in_words(change)}")
            rows = merged(in_force, [offered])
            try:
                generated = {name: self._generate(workload, rows) for name, workload in workloads.items()}
            except Exception as error:  # A kernel's author may have missed a mixture, and the search goes on.
                subject.outcome.reject(
                    offered.settings, f"it does not compile: {type(error).__name__}: {error}"
                )
                continue
            digests = [code.digest for code in generated.values()]
            if digests in codes or not any(
                q.row == offered for code in generated.values() for q in code.asked
            ):
                continue
            codes.append(digests)
            if declined := {
                note for name, code in generated.items() for note in code.declined - controls[name].declined
            }:
                subject.outcome.reject(offered.settings, f"the kernel declines it: {min(declined)}")
                continue
            changed = [name for name, code in generated.items() if code.digest != controls[name].digest]
            own = {name: entry(name, in_words(change), rows) for name in changed}
            candidates.append(
                Candidate(offered.settings, {name: source.name for name, source in own.items()})
            )
            sources += own.values()
        needed = [name for name in workloads if any(name in candidate.entries for candidate in candidates)]
        before, after = ([entry(name, label, in_force) for name in needed] for label in ("before", "after"))
        pairs = {
            name: (first.name, last.name) for name, first, last in zip(needed, before, after, strict=True)
        }
        return Contest(row, pairs, candidates), [*before, *sources, *after]

    def _compile(self, contests: Sequence[tuple[Subject, Contest]], sources: list[Source]) -> Compiled | None:
        """Takes the candidates that do not compile out of their contests."""
        by_name = {source.name: source for source in sources}
        self._report("compiling the candidates")
        try:
            return Compiled(sources, [self._variant]) if sources else None
        except CompileError:
            for subject, contest in contests:
                for candidate in list(contest.candidates):
                    names = candidate.entries.values()
                    try:
                        build_all(
                            {f"f{at}": by_name[name].program for at, name in enumerate(names)},
                            [self._variant],
                        )
                    except CompileError as error:
                        subject.outcome.reject(candidate.settings, str(error))
                        contest.candidates.remove(candidate)
                        sources = [source for source in sources if source.name not in names]
        return (
            Compiled(sources, [self._variant]) if any(contest.candidates for _, contest in contests) else None
        )

    def _hold(self, subject: Subject, contest: Contest, sources: list[Source], target: str) -> bool:
        """The best of several timings is flattered by chance, so it must then win a second time."""
        compiled = self._compile([(subject, contest)], sources)
        if compiled is None:
            return False
        with outputs.scratch() as folder:
            bundle = Bundle(compiled.save(folder))
            found = list(scores(contest, self._time(bundle, target, ())))
            subject.outcome.count(found)
            if (best := winner(found)) is None:
                return False
            own = best.candidate.entries
            results = self._time(
                bundle, target, [*own.values(), *(n for w in own for n in contest.controls[w])]
            )
        confirmed = winner(list(scores(contest, results)))
        if confirmed:
            subject.outcome.adopt(confirmed)
            save(self.outcomes, results, self._file)
        return confirmed is not None

    def _time(self, bundle: Bundle, target: str, names: Sequence[str]) -> Results:
        results = bench_bundle(
            bundle, [target], names, lambda step, *counts: self._report(f"timing {step}"), Settings(SECONDS)
        )
        for reason in results.unavailable.values():
            raise TargetError(reason)
        return results


def _subjects(asked: Sequence[tuple[Question, Source]], variant: Variant, reach: Reach) -> list[Subject]:
    known = dict.fromkeys(name for question, _ in asked for name in question.facts)
    for name in filter(None, (*reach.any, reach.up_to)):
        if name not in known:
            raise unknown_name("fact", name, known)
    families: dict[bytes, list[tuple[Question, Source]]] = {}
    for question, workload in asked:
        where = {name: fact for name, fact in question.facts.items() if name not in (*reach.any, reach.up_to)}
        families.setdefault(msgspec.json.encode([question.kernel, where]), []).append((question, workload))
    subjects: dict[tuple[bytes, int], Subject] = {}
    for key, family in families.items():
        (kernel, where), sizes = (
            msgspec.json.decode(key),
            [q.facts.get(reach.up_to or "", 0) for q, _ in family],
        )
        if not all(isinstance(size, int) for size in sizes):
            raise ArgumentError(f"--up-to takes a size, and {reach.up_to} is not one")
        for size, (question, workload) in zip(sizes, family, strict=True):
            up_to = {reach.up_to: size} if reach.up_to and size < max(sizes) else {}
            row = Row(kernel, variant.name, question.row.settings if question.row else {}, "", where, up_to)
            subjects.setdefault((key, size), Subject(Outcome(row))).workloads.append(workload)
    return list(subjects.values())


def _changes(kernel: str) -> Iterator[dict[str, Setting]]:
    declared, chance = CANDIDATES[kernel], random.Random(0)
    singles = [{name: value} for name, values in declared.items() for value in values]
    yield from singles
    for _ in singles:
        yield {name: chance.choice(values) for name, values in declared.items() if chance.random() < 0.5}
