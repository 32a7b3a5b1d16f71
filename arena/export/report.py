"""The measurements of a submission, checked against their limits."""

from typing import NamedTuple

import msgspec

from verdax.arena.export.validator import ValidationResult
from verdax.arena.submissions.notices import KAGGLE_ARCHIVE_BYTES

MAX_FIRST_TURN_SECONDS = 15
MAX_LATER_TURN_SECONDS = 0.3


class _CheckResult(NamedTuple):
    has_passed: bool
    description: str


class _Checklist(msgspec.Struct, kw_only=True):
    """The base of a report whose checks follow from its other fields."""

    failed: list[str] = []  # the names of the failed checks
    checks: dict[str, str] = {}  # the measurement or the cause of failure, for each check that ran

    def __post_init__(self) -> None:
        checks = self._run_checks()
        self.failed = [name for name, check in checks.items() if not check.has_passed]
        self.checks = {name: check.description for name, check in checks.items()}

    def summary(self) -> str:
        """Return one line for each check."""
        return "\n".join(
            f"{'FAILED' if name in self.failed else 'ok':6}  {name:11}  {description}"
            for name, description in self.checks.items()
        )

    def format_error_message(self) -> str:
        """Return the failed checks on one line."""
        return "; ".join(f"the check {name} failed: {self.checks[name]}" for name in self.failed)

    def _run_checks(self) -> dict[str, _CheckResult]:
        raise NotImplementedError


class ExportReport(_Checklist):
    """The result of `export_agent`. Its fields are the JSON keys of `eval.py export`."""

    out: str
    written: bool
    size_bytes: int
    money_here: list[int]  # by seat, on the JAX engine
    trial: ValidationResult  # of the same game under the official runner
    http_trial: ValidationResult | None = None  # of that game over HTTP, unless `trial` failed

    def summary(self) -> str:
        """Return one line for each check, and one that says whether the archive was written."""
        return f"{super().summary()}\n{'Wrote' if self.written else 'Did not write'} {self.out}"

    def _run_checks(self) -> dict[str, _CheckResult]:
        checks = {"size": _check_size(self.size_bytes)}
        checks |= _check_games(self.trial, self.http_trial, must_repeat=True)
        if not self.trial.error:
            description = f"{self.trial.money} there and {self.money_here} here"
            checks["money"] = _CheckResult(self.trial.money == self.money_here, description)
        return checks


class CheckReport(_Checklist):
    """The result of `check_submission`. Its fields are the JSON keys of `eval.py check`."""

    submission: str
    size_bytes: int | None  # as an archive; None if it is too large to pack
    file_error: str | None  # why Kaggle could not load it; then no game is played
    trial: ValidationResult | None = None  # of a game under the official runner
    http_trial: ValidationResult | None = None  # of that game over HTTP, unless `trial` failed

    def _run_checks(self) -> dict[str, _CheckResult]:
        if self.size_bytes is None:
            return {"size": _CheckResult(False, self.file_error or "")}
        checks = {
            "size": _check_size(self.size_bytes),
            "files": _CheckResult(
                not self.file_error, self.file_error or "main.py is at the root and compiles"
            ),
        }
        return checks | (_check_games(self.trial, self.http_trial, must_repeat=False) if self.trial else {})


def _check_size(size_bytes: int) -> _CheckResult:
    description = f"{size_bytes / 2**20:.2f} MiB, with a limit of {KAGGLE_ARCHIVE_BYTES >> 20}"
    return _CheckResult(size_bytes < KAGGLE_ARCHIVE_BYTES, description)


def _check_games(
    trial: ValidationResult, http_trial: ValidationResult | None, must_repeat: bool
) -> dict[str, _CheckResult]:
    """Check the game under each runner. With `must_repeat`, both must end with the same money."""
    if trial.error:  # the times and the money of a failed game are meaningless
        return {"runs": _CheckResult(False, trial.error)}
    jax_version = f", with JAX {trial.jax}" if trial.jax else ""
    checks = {
        "runs": _CheckResult(True, f"`{trial.entry_point}` under the official runner{jax_version}"),
        "first_turn": _check_duration(trial.first_turn_seconds, MAX_FIRST_TURN_SECONDS),
        "later_turns": _check_duration(trial.later_turn_seconds, MAX_LATER_TURN_SECONDS),
    }
    if http_trial is None:
        return checks
    if http_trial.error:
        http_check = _CheckResult(False, http_trial.error)
    elif http_trial.money == trial.money:
        http_check = _CheckResult(True, f"the same money, {trial.money}, over HTTP")
    else:
        description = f"{http_trial.money} over HTTP and {trial.money} in one process"
        explanation = ", as expected only if it is random, reads the clock or shares state between seats"
        http_check = _CheckResult(not must_repeat, description + ("" if must_repeat else explanation))
    return checks | {"http": http_check}


def _check_duration(seconds: float | None, max_seconds: float) -> _CheckResult:
    assert seconds is not None
    return _CheckResult(seconds < max_seconds, f"at most {seconds:.3f} s, with a limit of {max_seconds}")
