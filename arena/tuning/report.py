"""The result of `train.py tune`."""

from verdax.arena.compare import Comparison
from verdax.arena.pages import BaseReport, Page, PagePart
from verdax.arena.reporting.statistics import PairedDifference
from verdax.envs.common.formatting import format_count


class TuningResult(BaseReport):
    """The tuned values, and their paired test. The fields from `verdict` on are empty without a test."""

    run: str  # the output directory, which is an agent
    step: int  # the number of finished generations
    finished: bool  # whether the last generation and the test are done
    values: dict[str, float]
    original_values: dict[str, float]
    verdict: str | None = None  # better, worse or unclear
    gain: PairedDifference | None = None  # of the search's objective for each seed, tuned minus original
    pairs: int | None = None  # the number of those seeds
    failures: tuple[int, int] | None = None  # test games in which the tuned and the original version failed
    comparisons: tuple[Comparison, ...] = ()  # one for each opponent; the tuned version is the candidate

    def page(self) -> Page:
        """Lay out the values, the overall test, and the comparison against each opponent."""
        rows = [[name, str(self.original_values[name]), str(value)] for name, value in self.values.items()]
        parts: list[PagePart] = [[["Constant", "Original", "Tuned"], *rows]]
        if self.gain and self.pairs and self.failures:
            parts.append(
                [
                    ["Tuned less original", "Change", "95% interval", "p", "Verdict"],
                    [
                        f"Objective on {format_count(self.pairs, 'test seed')}",
                        *self.gain.format_cells("+,.0f"),
                        str(self.verdict),
                    ],
                ]
            )
            tuned_failures, original_failures = self.failures
            if tuned_failures or original_failures:
                parts.append(
                    f"The tuned version failed in {format_count(tuned_failures, 'test game')}, "
                    f"and the original in {original_failures:,}."
                )
        for comparison in self.comparisons:
            parts += comparison.page().parts
        if not self.finished:
            parts.append("The run is unfinished; the same command resumes it.")
        outcome = f"{self.verdict} in the test" if self.verdict else "not tested"
        return Page(f"{self.run} after {format_count(self.step, 'generation')}: {outcome}", parts)
