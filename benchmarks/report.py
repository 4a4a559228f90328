"""Writes the results into the tables of docs/performance.md, and draws the README's chart."""

import re
from pathlib import Path
from statistics import geometric_mean, median, quantiles

import results
from cases import CASES, NEW_TOKENS, PROMPT_TOKENS
from formats import FORMATS, WIDE_MODEL
from suite import TUNED, UNTUNED

DOCS = results.PATH.parent
TIMES = "\N{MULTIPLICATION SIGN}"
TOKENS = {"prefill": PROMPT_TOKENS, "decode": NEW_TOKENS}


class Row:
    """One phase of a case."""

    def __init__(self, name, phase, case):
        self.title, self.phase, self.case = ", ".join(filter(None, (name, phase))), phase, case
        self.times = {x: y["seconds"][phase] for x, y in case["sides"].items() if "seconds" in y}
        self.peers = [x for x in case["sides"] if x not in (TUNED, UNTUNED)]
        self.rival = min((x for x in self.peers if x in self.times), key=self.seconds)
        self.ratios = self.against(self.rival, TUNED)
        self.ratio = median(self.ratios)

    def seconds(self, side):
        return median(self.times[side])

    def against(self, slow, fast):
        return [a / b for a, b in zip(self.times[slow], self.times[fast], strict=True)]

    def speed(self, side):
        if side not in self.times:
            return "fails"
        if self.phase:
            return f"{TOKENS[self.phase] / self.seconds(side):,.0f}"
        return f"{self.seconds(side) * 1e3:.3g} ms"

    def cells(self):
        low, _, high = quantiles(self.ratios, n=4, method="inclusive")
        return {
            "": self.title,
            **{side: self.speed(side) for side in (TUNED, *sorted(self.peers, key=str.lower))},
            "Ratio": f"**{self.ratio:.2f}{TIMES}**",
            "Spread": f"{low:.2f} to {high:.2f}",
            "Roofline": f"{self.case['bounds'][self.phase] / self.seconds(TUNED):.0%}",
            "No search": f"{median(self.against(TUNED, UNTUNED)):.0%}",
        }


def table(rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(x.values() for x in rows)]
    return "\n".join(f"| {' | '.join(x)} |".replace("|  |", "| |") for x in lines)


def groups(whole):
    found = {}
    for name in (x.name for x in CASES if x.name in whole["cases"]):
        case = whole["cases"][name]
        found.setdefault(case["group"], []).extend(Row(name, x, case) for x in case["bounds"])
    return found


def starts(whole, name):
    sides = {x: y for x, y in whole["cases"][name]["sides"].items() if "seconds" in y}
    peers = [x for x in sides if x not in (TUNED, UNTUNED)]
    warm, theirs, through_torch = (
        sides[TUNED]["start_seconds"],
        whole["cases"][name].get("starts"),
        {},
    )
    if theirs:
        through_torch = {
            "Of that, snell's own": f"{warm - theirs['Dynamo']:.1f} s",
            "Inductor, cold": f"{sides['Inductor']['start_seconds']:.0f} s",
            "Inductor, warm": f"{theirs['Inductor']:.1f} s",
        }
    return {
        "": name,
        "Cold": f"{sides[UNTUNED]['start_seconds']:.1f} s",
        "Warm": f"{warm:.1f} s",
        **through_torch,
        "Peak memory": f"{sides[TUNED]['peak_bytes'] / 1e6:,.0f} MB",
        "The leanest peer's": f"{min(sides[x]['peak_bytes'] for x in peers) / 1e6:,.0f} MB",
    }


def overheads(found):
    call, growth = found["tiny_call"], found["growth"]
    sizes = zip(growth["layers"], growth["seconds"], growth["bytes"], strict=True)
    rows = {
        "From typing a warm `snell generate` to its first token": (
            f"{found['first_token']['seconds']:.2f} s"
        ),
        "Its rate by a stopwatch, with sampling and printing, over that of `snell bench`": (
            f"{found['stopwatch']['share']:.0%}"
        ),
        "Decoding beside a busy process, over decoding alone": (
            f"{found['busy_neighbour']['share']:.0%}"
        ),
        "A call of a tiny program; and through `jit`": (
            f"{call['program_seconds'] * 1e6:.0f} µs; {call['jit_seconds'] * 1e6:.0f} µs"
        ),
        **{f"Compiling {n} distinct layers": f"{s:.1f} s, {b / 1e6:.0f} MB" for n, s, b in sizes},
    }
    return table([{"": name, "Result": x} for name, x in rows.items()])


def formats(found, model):
    """llama.cpp's figure stands in brackets, after snell's."""
    rate = ",.1f" if model == WIDE_MODEL else ",.0f"
    columns = {
        "Weights, MB": ("bytes", 1e6, ",.0f"),
        "Peak memory, MB": ("peak_bytes", 1e6, ",.0f"),
        "Prefill": ("prefill_tokens_per_s", 1, rate),
        "Decode": ("decode_tokens_per_s", 1, rate),
        "Perplexity": ("perplexity", 1, ".2f"),
    }

    def cell(sides, key, unit, style):
        ours, *theirs = (format(x[key] / unit, style) for x in sides.values())
        return ours + "".join(f" ({x})" for x in theirs)

    titles = (f"{Path(model).name} {name}" for name in FORMATS[model])
    return table(
        [
            {"": f"`{x.split()[1]}`"} | {name: cell(found[x], *y) for name, y in columns.items()}
            for x in titles
            if x in found
        ]
    )


def experts(found):
    def row(quant, phase):
        few, every = (found[quant][n][f"{phase}_tokens_per_s"] for n in ("2", "16"))
        speeds = {"2 of 16": f"{few:,.0f}", "All 16": f"{every:,.0f}"}
        return {"": f"{quant}, {phase}", **speeds, "Ratio": f"**{few / every:.1f}{TIMES}**"}

    return table([row(quant, phase) for quant in found for phase in TOKENS])


def training(found):
    def row(name, times):
        ours, *peers = times
        return {
            "": name,
            "snell": f"{times[ours]:.3g} ms",
            "Peers": ", ".join(f"{x} {times[x]:.3g} ms" for x in peers),
            "Ratio": f"**{min(times[x] for x in peers) / times[ours]:.2f}{TIMES}**",
        }

    cases = found["training"]
    budget = max(x["budget"] for x in cases.values())
    rows = table([row(name, x["ms"]) for name, x in cases.items()])
    return f"{rows}\n\nAfter {budget:g} s of search each. {described(found['machine'])}"


def serving(found):
    load, soak = found["serving"]["load"], found["serving"]["soak"]
    rates, same, turn = load["tokens a second"], load["greedy answers"], load["first token"]
    ours, memory = rates["snell"], soak["memory, MB"]

    def row(clients):
        peer = max(x[clients] for side, x in rates.items() if side != "snell")
        speeds = {side: f"{x[clients]:,.0f}" for side, x in rates.items()}
        return {"Clients": clients, **speeds, "Ratio": f"**{ours[clients] / peer:.2f}{TIMES}**"}

    tie = f"; the widest tie was {same['widest tie']:.2f} in the logits" * (same["the same"] < 8)
    rest = {
        "8 clients' tokens a second, over one's": f"{ours['8'] / ours['1']:.2f}{TIMES}",
        "Greedy answers that are the same in a batch": f"{same['the same']} of 8{tie}",
        f"The first token after {turn['tokens']:,} tokens; and in the next turn": (
            f"{turn['first']:.2f} s; {turn['second']:.2f} s"
        ),
        f"Requests in a soak of {soak['seconds']:g} s": ", ".join(
            f"{count:,} {ending}" for ending, count in soak["requests"].items()
        ),
        "Pages that stayed held": f"{soak['pages held']:g}",
        "Memory after a quarter, half and all of it": ", ".join(
            f"{memory[n]:,.0f} MB" for n in (4, 9, 19)
        ),
    }
    tables = table([*map(row, ours)]), table([{"": x, "Result": y} for x, y in rest.items()])
    return "\n\n".join([*tables, described(found["machine"])])


def described(machine):
    versions = ", ".join(f"{x} {version}" for x, version in machine["packages"].items() if version)
    return "{cpu}; {instruction_set}; {threads} threads. ".format_map(machine) + f"With {versions}."


def sections(whole, f32):
    """The text between each pair of markers in the page."""
    found = {"machine": described(whole["machine"]), "f32 machine": described(f32["machine"])}
    numbers = results.read(results.NUMBER_FORMATS)
    for group, rows in (groups(whole) | groups(f32)).items():
        mean, budget = geometric_mean(x.ratio for x in rows), max(x.case["budget"] for x in rows)
        found[group] = f"{table([x.cells() for x in rows])}\n\nAfter {budget:g} s of search each. "
        found[group] += f"The geometric mean of the ratios is {mean:.2f}{TIMES}."
    for marker, source in (("starts", f32), ("language starts", whole)):
        large = (x for x in CASES if x.group.endswith("models") and "depth" not in x.name)
        found[marker] = table([starts(source, x.name) for x in large if x.name in source["cases"]])
    for marker, model in zip(("small formats", "wide formats"), FORMATS, strict=True):
        found[marker] = formats(numbers["formats"], model)
    return found | {
        "overheads": overheads(whole["overheads"]),
        "experts": experts(numbers["experts"]),
        "formats machine": described(numbers["machine"]),
        "serving": serving(results.read(results.SERVING)),
        "training": training(results.read(results.TRAINING)),
    }


def filled(page, whole, f32):
    texts = sections(whole, f32)
    marked = r"(<!-- ([\w ]+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda x: f"{x[1]}\n{texts[x[2]]}\n\n{x[3]}", page, flags=re.S)


def draw(whole, f32, path):
    from matplotlib.figure import Figure

    found = groups(whole) | groups(f32)
    matmuls = found.pop("matmuls")
    rows = (x for group in ("language models", "models", "rows") for x in found[group])
    bars = [(x.title, x.ratio, x.rival.split(",")[0]) for x in rows]
    bars.append(("Ten matmuls, geometric mean", geometric_mean(x.ratio for x in matmuls), "BLAS"))
    titles, ratios, _ = zip(*bars, strict=True)
    figure = Figure((8, 0.28 * len(bars) + 0.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(titles, ratios, color=["#2f6f9f" if x >= 1 else "#b5533c" for x in ratios])
    axes.bar_label(drawn, [f"{x:.2f}{TIMES} {peer}" for _, x, peer in bars], padding=4, fontsize=9)
    axes.axvline(1, color="#444", linewidth=1, linestyle="--")
    axes.set(xlim=(0, max(ratios) * 1.25), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("snell's speed over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    both, page = (results.read(results.PATH), results.read(results.F32)), DOCS / "performance.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), *both), encoding="utf-8")
    draw(*both, DOCS / "speed.png")
