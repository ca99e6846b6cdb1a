"""A benchmark's results as one page that needs no other file, and its plots as files."""

from pathlib import Path

import jinja2

from quiree.cli import bench_plots, bench_tables
from quiree.runtime import outputs
from quiree.runtime.bench_results import Case, Limits, Rate, Results
from quiree.runtime.errors import ArgumentError
from quiree.runtime.manifest import symbol_from


def check_destinations(page: Path | None, folder: Path | None) -> None:
    if page and (page.is_dir() or page.suffix.lower() not in (".html", ".htm")):
        raise ArgumentError(f"--html is {page}; expected the name of a file that ends in .html")
    if folder and folder.exists() and not folder.is_dir():
        raise ArgumentError(f"--svg is {folder}, which is a file; expected a folder")


def write(results: Results, page: Path | None, folder: Path | None) -> list[Path]:
    """Returns the files that it wrote."""
    rows = results.rows
    plots = {
        variant: {
            "roofline": bench_plots.roofline(
                [case for case in results.cases if case.variant == variant],
                results.limits.get(variant, Limits()),
            ),
            "peers": bench_plots.against_peers([row for row in rows if row.variant == variant]),
        }
        for variant in results.devices
    }
    texts = {
        folder / f"{kind}-{symbol_from(variant)}.svg": plot
        for variant, drawn in plots.items()
        for kind, plot in drawn.items()
        if folder and plot
    }
    if page:
        matrix: dict[str, dict[str, Case | Rate]] = {}
        for row in rows:  # Of two runs of one case, a failure shows.
            cells = matrix.setdefault(row.name, {})
            cells[row.variant] = row if row.status == "fail" else cells.get(row.variant, row)
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
        texts[page] = template.render(
            results=results, matrix=matrix, plots=plots, tables=bench_tables.tables, notes=bench_tables.notes
        )
    for path, text in texts.items():
        outputs.write_whole(path, text.encode())
    return list(texts)
