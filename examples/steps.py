"""A search, and its loop rewrites replayed one by one."""

import itertools

from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import usable_targets
from snell.compiler.pipeline import compile_functions
from snell.driver import settings
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.store.cache import Cache
from snell.tuning.bench import Bench


class Lab:
    def __init__(self):
        chosen = settings.resolve()
        self.builder = CpuBuilder(usable_targets()[0], chosen.threads, Cache(chosen.cache))
        self.scheduler, self.hardware = self.builder.scheduler, self.builder.hardware
        self.bench = Bench(self.builder, cold=False)

    def __enter__(self):
        return self

    def __exit__(self, *problem):
        self.bench.__exit__(*problem)

    def kernels(self, graph, budget):
        """What a call of the graph runs, after a search."""
        graph.compile(budget=budget)
        functions = {"main": graph._function()}
        found = compile_functions(functions, self.scheduler, self.builder.records)
        return [call.kernel for call in found.entries["main"].assemblies[0].calls]

    def show(self, what, schedules):
        """Each schedule is compiled, checked and timed."""
        print(f"{sum(self.bench.measure(schedules)) * 1e3:10.2f} ms  {what}", flush=True)

    def replay(self, kernel, together):
        """From the naive loop nest to the winner. `together` says which steps share a line."""
        schedule = CpuSchedule.naive(kernel, self.hardware)
        self.show("the naive loop nest", [schedule])
        for _, group in itertools.groupby(self.builder.schedule(kernel).steps, together):
            steps = list(group)
            schedule = schedule.replayed(steps)
            self.show("; ".join(map(str, steps)), [schedule])
        print(f"\n{schedule}")

    def gains(self, kernel):
        """Each time that the search found something faster, and what it had changed."""
        trials = list(self.builder.records.get(kernel.record).trials.values())
        print(f"\nThe search timed {len(trials)} candidates:")
        best = None
        for number, trial in enumerate(trials, 1):
            if trial.seconds and (not best or trial.seconds < best.seconds):
                changed = sorted(trial.choices.items() - best.choices.items()) if best else ()
                what = ", ".join(f"{name}: {x}" for name, x in changed) or "the first candidate"
                print(f"{trial.seconds * 1e3:10.2f} ms  trial {number}, {what}")
                best = trial
