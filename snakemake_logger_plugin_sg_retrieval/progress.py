"""The job counts of each stage, and the estimated time left."""

from collections.abc import Mapping
from dataclasses import dataclass, field


def format_clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_estimate(seconds: float) -> str:
    if seconds < 55:
        return f"{max(10, round(seconds, -1)):.0f} s"
    return f"{max(1, seconds / 60):.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


@dataclass
class StageProgress:
    name: str
    job_count: int
    finished_count: int = 0
    finished_seconds: float = 0.0
    """The sum of the finished jobs' durations."""
    start_times: dict[int, float] = field(default_factory=dict)
    """By the id of each running job."""

    @property
    def is_finished(self) -> bool:
        return self.finished_count >= self.job_count

    @property
    def is_active(self) -> bool:
        return not self.is_finished and bool(self.finished_count or self.start_times)

    def estimate_job_seconds(self, now: float) -> float:
        """Return the summed duration that the unfinished jobs still need, at the finished jobs' mean."""
        mean_seconds = self.finished_seconds / self.finished_count
        spent_seconds = sum(min(now - start_time, mean_seconds) for start_time in self.start_times.values())
        return mean_seconds * (self.job_count - self.finished_count) - spent_seconds


class Progress:
    def __init__(self, job_counts: Mapping[str, int]) -> None:
        self.stages = {name: StageProgress(name, count) for name, count in job_counts.items()}
        self._stages_by_job: dict[int, StageProgress] = {}

    def start_job(self, job_id: int, rule_name: str, now: float) -> None:
        # A checkpoint of an enclosing workflow can add rules to the DAG.
        stage = self.stages.setdefault(rule_name, StageProgress(rule_name, 0))
        stage.start_times[job_id] = now
        stage.job_count = max(stage.job_count, stage.finished_count + len(stage.start_times))
        self._stages_by_job[job_id] = stage

    def finish_job(self, job_id: int, now: float) -> StageProgress | None:
        """Return the job's stage, or None if `start_job` did not see the job."""
        if stage := self._stages_by_job.pop(job_id, None):
            stage.finished_count += 1
            stage.finished_seconds += now - stage.start_times.pop(job_id)
        return stage

    def discard_job(self, job_id: int) -> None:
        """Forget a failed job's start time. A retry starts it again."""
        if stage := self._stages_by_job.pop(job_id, None):
            del stage.start_times[job_id]

    def format_status(self, now: float) -> str:
        """The time left covers the stages that have finished a job. The others are only counted."""
        unfinished = [stage for stage in self.stages.values() if not stage.is_finished]
        active = sorted(
            (stage for stage in unfinished if stage.is_active), key=lambda stage: -stage.finished_seconds
        )
        counts = ", ".join(f"{stage.name} {stage.finished_count:,}/{stage.job_count:,}" for stage in active)
        measured = [stage for stage in active if stage.finished_count]
        if not measured:
            return f"{len(unfinished)} of {len(self.stages)} stages left: {counts}".removesuffix(": ")
        job_seconds = sum(stage.estimate_job_seconds(now) for stage in measured)
        estimate = f"about {format_estimate(job_seconds / max(1, len(self._stages_by_job)))} left"
        if other_count := len(unfinished) - len(measured):
            estimate += f" + {other_count} stage{'s' * (other_count > 1)}"
        return f"{estimate}: {counts}"
