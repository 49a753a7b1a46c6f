"""Where a run's wall time went."""

from slicewise.runs.history import Event, History

_TIMED = ("compile", "restore", "evaluation", "save")


def wall_seconds(history: History) -> dict[str, float]:
    """The parts add up to the time from the first start to the last sign of life.

    The pause between a run's end and its extension is nobody's loss, and is left out.
    """
    parts = dict.fromkeys(("steps", *_TIMED, "lost", "other"), 0.0)
    attempts = history.attempts
    for index, events in enumerate(attempts):
        start, following = events[0], [attempt[0] for attempt in attempts[index + 1 :]]
        # Any later start may have gone back to an older checkpoint.
        last = min((later["step"] for later in following), default=history.steps[-1])
        kept = (history.steps > start["step"]) & (history.steps <= last)
        clock = float(history.step_seconds[kept].sum())
        timed = [e for e in events if e["event"] in _TIMED and e["step"] <= last]
        # A step's seconds include the evaluation and the save that came before it.
        between = sum(e["seconds"] for e in timed if start["step"] < e["step"] < last)
        own = {"steps": max(clock - between, 0)}
        own |= {kind: sum(e["seconds"] for e in timed if e["event"] == kind) for kind in _TIMED}
        ended = [e for e in events if e["event"] == "stop" or e in timed]
        lived = max([sum(own.values())] + [e["time"] - start["time"] for e in ended])
        own["other"] = lived - sum(own.values())
        if following and not _completed(events):
            own["lost"] = max(following[0]["time"] - start["time"] - lived, 0)
        for part, seconds in own.items():
            parts[part] += seconds
    return parts


def _completed(events: list[Event]) -> bool:
    return any(event.get("status") in ("finished", "reached_target") for event in events)
