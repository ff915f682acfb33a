"""Self-contained HTML pages: the report and the study."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tilestep.plugin import files
from tilestep.plugin.progress import cell_text, duration


def write_page(path: Path, template: str, **values: object) -> None:
    """Every value is escaped, but for the drawings, whose text Matplotlib has escaped."""
    pages = Environment(
        loader=PackageLoader(__name__, "templates"), autoescape=True, undefined=StrictUndefined
    )
    pages.filters.update(duration=duration, cell=cell_text)
    files.write_atomically(path, pages.get_template(template).render(values).encode())
