"""Checks and times a bundle's cases, beside peers and the machine's limits."""

from quiree.runtime.bench.measuring import Settings, bench_bundle

__all__ = ["Settings", "bench_bundle"]
