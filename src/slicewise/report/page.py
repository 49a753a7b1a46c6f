"""A command's report, made once and given as JSON, in the terminal and as a page."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

from slicewise.report.chart import Chart
from slicewise.report.tables import Table
from slicewise.report.terminal import Terminal, printable


class Section(NamedTuple):
    """One with nothing in it is left out. Charts are made only for the page."""

    title: str
    tables: Sequence[Table] = ()
    lines: Sequence[str] = ()
    charts: Callable[[], Iterable[Chart]] = tuple
    page_only: bool = False


@dataclass
class Report:
    title: str
    result: dict[str, Any]  # what --json prints
    sections: list[Section]
    findings: Sequence[str]  # the terminal ends with them, and the page begins with them
    glossary: Sequence[str] = ()  # for the page, whose reader may not have the manual
    footer: Mapping[str, str] = field(default_factory=dict)  # for the terminal: what to do next

    def show(self, terminal: Terminal) -> None:
        sections = [*self.sections, Section("Findings", lines=self.findings)]
        shown = [one for one in sections if (one.tables or one.lines) and not one.page_only]
        for section in shown:
            if section is not shown[0]:
                terminal.say()
            terminal.paragraph(section.title, style="bold")
            for table in section.tables:
                if table is not section.tables[0]:
                    terminal.say()
                terminal.table(*table)
            for line in section.lines:
                terminal.paragraph(line, "- ")
        if self.footer:
            terminal.say()
            terminal.facts(self.footer)

    def page(self) -> str:
        """One file, which needs no network."""
        from jinja2 import Environment
        from plotly.offline import get_plotlyjs

        template = files(__package__).joinpath("page.html").read_text("utf-8")
        page = Environment(autoescape=True, finalize=_visible).from_string(template)
        return page.render(report=self, plotly=get_plotlyjs())


def _visible(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # not what is marked as safe
