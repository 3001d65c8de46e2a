"""What became of one run, and which of its faults count in a comparison."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    died: list[str]
    accepted: int
    failed: int
    lost: int
    duplicated: int
    stalled_lanes: list[str]
    # The types of error seen, other than the library's connection failures.
    errors: set[str]

    def faults(self):
        """The kinds of harm, without their counts, which differ from run to run."""
        faults = {f"{process} died" for process in self.died}
        faults |= {f"{lane} lane stalled" for lane in self.stalled_lanes}
        if self.lost:
            faults.add("lost jobs")
        if self.duplicated:
            faults.add("duplicated jobs")
        return faults | self.errors
