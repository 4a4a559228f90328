"""What a report holds. It is plain data, and the JSON has the same fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    function: str
    text: str  # empty where the file can't be read


@dataclass(frozen=True)
class Attempt:
    """A candidate that the search timed."""

    at: float  # seconds of search before it
    seconds: float | None  # at the sizes that the search times; None if it was rejected
    choices: dict[str, str]
    won: bool  # a faster time alone doesn't win: it has to be confirmed


@dataclass(frozen=True)
class KernelReport:
    name: str  # K1 takes the most time in its phase
    key: str  # the start of the name that SNELL_DEBUG gives it
    calls: int
    lines: tuple[Line, ...]  # the one with the most work first
    buffers: tuple[str, ...]
    rules: tuple[str, ...]  # of the algebra
    tuned: bool  # whether a search's winner replaced the first candidate
    steps: tuple[str, ...]  # of the schedule
    loops: str
    axes: dict[str, int]  # how far each runs
    passes: dict[str, int]  # over each reduced axis
    seconds: float | None  # of one call; None if it can't run on made-up arguments
    share: float  # of its phase's time, with all its calls
    instructions: float
    nbytes: int
    bound: float  # the seconds that the roofline allows one call
    roof: str  # that sets the bound
    roofline_share: float | None  # bound / seconds
    trials: tuple[Attempt, ...]
    source: str
    library: str | None = None  # that won over snell's own candidates
    stale: bool = False  # whether this machine's record has choices that no longer apply


@dataclass(frozen=True)
class Step:
    """One on the way from the program as it was written."""

    rule: str
    summary: str  # of what it did
    kernels: tuple[str, ...]  # that it went into


@dataclass(frozen=True)
class Vertex:
    """A primitive or a kernel, or a value that comes from elsewhere if it has no `kernels`."""

    label: str
    detail: str
    kernels: tuple[str, ...]  # that do its work
    inputs: tuple[int, ...]  # earlier vertices


@dataclass(frozen=True)
class RegionReport:
    """A part of the graph that was planned alone. Layers that repeat give one of these."""

    count: int
    share: float  # of its phase's time, with all its repeats
    line: Line | None  # that does the most work
    primitives: tuple[Vertex, ...]
    kernels: tuple[Vertex, ...]


@dataclass(frozen=True)
class Lifetime:
    """Where a temporary value lies in the arena, and from which wave to which."""

    offset: int
    nbytes: int
    first: int
    last: int
    kernel: str  # that writes it first


@dataclass(frozen=True)
class Arena:
    nbytes: int
    waves: int
    buffers: tuple[Lifetime, ...]


@dataclass(frozen=True)
class Phase:
    """One call of an entry point, at certain sizes."""

    name: str
    entry: str
    sizes: dict[str, int]
    summary: str  # of the sizes, in words
    seconds: float  # of all its kernels' calls
    bound: float  # the same, by the roofline
    kernels: tuple[KernelReport, ...]
    regions: tuple[RegionReport, ...]
    arena: Arena
    launches: int | None = None  # on a GPU, where kernels that run side by side share one
    derivation: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Machine:
    instruction_set: str
    threads: int
    lanes: int  # of a vector, or of a warp
    peak: float  # vector instructions a second
    bandwidths: dict[str, float]  # bytes a second, from memory and from each cache
    unit: str = "thread"  # that `threads` counts
    issue: float = 0  # vector instructions a second of any kinds, if that is more than `peak`


@dataclass(frozen=True)
class Search:
    """All the searches for this program's kernels, with the time between them left out."""

    seconds: float
    candidates: int
    resumed: tuple[float, ...]  # where each search after the first begins
    plans: tuple[Attempt, ...]  # other ways to fuse a region
    stale_plans: int = 0  # records of plans that have choices that no longer apply


@dataclass(frozen=True, repr=False)
class Findings:
    title: str
    machine: Machine
    phases: tuple[Phase, ...]
    search: Search
    notes: tuple[str, ...]

    @property
    def kernels(self) -> list[KernelReport]:
        """Those of every phase."""
        return [kernel for phase in self.phases for kernel in phase.kernels]
