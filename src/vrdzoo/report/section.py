"""The part of a report that covers one group of comparable runs."""

from dataclasses import dataclass

from vrdzoo.report.options import ReportOptions
from vrdzoo.report.run_groups import RunGroup
from vrdzoo.report.table import Table


@dataclass
class Section:
    """A run group and its tables. Every document format renders a list of sections."""

    group: RunGroup
    tables: list[Table]
    options: ReportOptions

    @property
    def caveat(self) -> str:
        """The runs' distinct warnings that their metrics are not the dataset's official ones, or ""."""
        caveats = [run.record["caveat"] for run in self.group.runs if run.record.get("caveat")]
        return " ".join(dict.fromkeys(caveats))
