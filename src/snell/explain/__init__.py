"""Says what the compiler made of a program, and how close each kernel comes to the machine."""

from snell.explain.findings import KernelReport, Phase
from snell.explain.report import Report
from snell.explain.survey import Case, explain, require_kernels

__all__ = ["Case", "KernelReport", "Phase", "Report", "explain", "require_kernels"]
