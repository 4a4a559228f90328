import psutil
import pytest

from snell.driver import settings
from snell.runtime import limits

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Sets up 64 cores, of which 48 are ours, in these control groups."""
    monkeypatch.delenv("SNELL_THREADS")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(48), raising=False)
    monkeypatch.setattr(limits, "GROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")

    def set_up(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return set_up


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 48),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 48),
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 48),
        ("0::/a/b:c\n", {"a/cpu.max": "125000 50000\n", "a/b:c/cpu.max": "max 100000\n"}, 3),
        ("3:cpu,cpuacct:/docker/unseen\n", V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu,cpuacct:/\n0::/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 48),
    ],
)
def test_threads_follow_affinity_and_quotas(host, membership, files, threads):
    host(membership, files)
    assert settings.resolve().threads == threads


def test_a_limit_on_memory_counts_wherever_it_is_above_the_process(host):
    host("0::/a/b\n", {"a/memory.max": "1000\n", "a/b/memory.max": "max\n"})
    assert limits.free_memory() < 1000
