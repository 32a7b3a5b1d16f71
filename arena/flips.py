"""A scatter plot of a comparison, which shows on which seeds the outcome flipped."""

from typing import Any

import numpy as np

from verdax.arena.compare import Comparison
from verdax.arena.pages import Chart

# The label, color and marker for each sign of the change in score.
_STYLES_BY_SIGN = {0: ("Same result", "0.6", "."), 1: ("Gained", "C0", "^"), -1: ("Lost", "C3", "v")}


def flips_chart(comparison: Comparison) -> Chart:
    """Plot the candidate's mean margin against the baseline's, with a point per seed of `comparison`."""
    candidate, baseline, opponent = comparison.players
    candidate_margins, baseline_margins = np.transpose([pair.margin for pair in comparison.results])
    candidate_scores, baseline_scores = np.transpose([pair.score for pair in comparison.results])
    signs = np.sign(candidate_scores - baseline_scores)

    def draw_seeds(axes: Any) -> None:
        for sign, (name, color, marker) in _STYLES_BY_SIGN.items():
            seed_mask = signs == sign
            label = f"{name}: {seed_mask.sum():,}"
            axes.plot(
                baseline_margins[seed_mask], candidate_margins[seed_mask], marker, color=color, label=label
            )
        axes.axline((0, 0), slope=1, color="0.6", ls=":", lw=1, label="No change")
        axes.axhline(0, color="black", lw=1)
        axes.axvline(0, color="black", lw=1)
        axes.set_xlabel(f"Margin of the baseline, {baseline} ($)")
        axes.set_ylabel(f"Margin of the candidate, {candidate} ($)")
        axes.legend()

    return Chart(f"Each seed against {opponent}", draw_seeds, height=4.5)
