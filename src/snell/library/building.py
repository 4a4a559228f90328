"""From graphs to the files of a library."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snell.backends.cpu import builder as cpu
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import Target, usable_targets
from snell.compiler.kernel.kernel import Kernel
from snell.driver import building
from snell.driver.settings import Settings
from snell.errors import ArgumentError
from snell.ir.graph import Function
from snell.library import interface
from snell.library.description import Code, Description, kernels_of
from snell.library.linking import Linker
from snell.library.platforms import Platform
from snell.library.weights import Weights
from snell.store import eviction
from snell.store.cache import replacing
from snell.tuning.encoding import Winners
from snell.tuning.records import Database

SOURCE_BYTES = 200_000  # of kernels, for one run of the compiler


@dataclass(frozen=True)
class Request:
    name: str
    platform: Platform
    instruction_sets: Sequence[str] = ()  # by default, the platform's choice
    is_static: bool = False
    flags: Sequence[str] = ()  # for the C compiler, such as a sanitizer's

    def __post_init__(self) -> None:
        if self.is_static and self.platform.is_wasm:
            raise ArgumentError("a WebAssembly module has no static form")
        self.platform.targets(self.instruction_sets)  # which raises if one is unknown


def build(
    functions: Mapping[str, Function],
    winners: Winners,
    request: Request,
    settings: Settings,
    folder: Path,
) -> list[Path]:
    """The program is planned for the best instruction set. The others get the same kernels, in
    schedules of their own, so that all read the same weights."""
    name, platform, cache = request.name, request.platform, settings.open_cache()
    targets, host = platform.targets(request.instruction_sets), usable_targets()
    settings = replace(settings, threads=1) if platform.is_wasm else settings
    if settings.budget and targets[0] not in host:
        raise ArgumentError(
            f"this machine can't time code for {targets[0].isa.name} on {platform}: tune the"
            " program where it will run, and save it there"
        )
    builders = [CpuBuilder(target, settings.threads, cache) for target in targets]
    executable = building.plan_saved(functions, winners, builders[0], settings)
    for other in builders[1:]:
        other.records.database = Database(cache, winners)
    weights = Weights(executable, functions, CpuBuilder(host[0], settings.threads, cache))
    files: dict[str, bytes] = {}
    with contextlib.closing(
        Linker(name, platform, request.is_static, cache, request.flags)
    ) as linker:
        if platform.is_wasm:
            files[f"{name}.mjs"] = interface.javascript(name, functions).encode()
        else:
            header, source = interface.c_files(
                name, functions, platform, [x.isa.name for x in targets]
            )
            files[f"{name}.h"] = header.encode()
            linker.add_runtime(source, {"interface.h": header})
        code = [_compiled(x, kernels_of(executable), linker) for x in builders]
        linker.add_runtime(Description(executable, weights).source(functions, code))
        files |= linker.linked()
    eviction.tidy(cache)
    return _write(folder, files, f"{name}.weights", weights)


def _compiled(builder: CpuBuilder, kernels: Sequence[Kernel], linker: Linker) -> Code:
    target: Target = builder.target
    own = f"_{linker.prefix}_{target.isa.name.replace('-', '_')}"
    suffixes, text, scratch = [f"{own}_{n}" for n in range(len(kernels))], "", 0
    for kernel, suffix in zip(kernels, suffixes, strict=True):
        source, nbytes = cpu.source(builder.schedule(kernel), suffix, text)
        text, scratch = text + source, max(scratch, nbytes)
        if len(text) >= SOURCE_BYTES or suffix == suffixes[-1]:
            linker.add_kernels(text, target.isa.cpu)
            text = ""
    return Code(target.isa, suffixes, -(-scratch // 4096) * 4096)


def _write(
    folder: Path, files: Mapping[str, bytes], weights_name: str, weights: Weights
) -> list[Path]:
    """No file replaces an old one until all are written. A process that has those open goes on."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name, data in files.items():
            stack.enter_context(replacing(folder / name)).write_bytes(data)
        with stack.enter_context(replacing(folder / weights_name)).open("xb") as file:
            weights.write(file)
    return [folder / name for name in (*files, weights_name)]
