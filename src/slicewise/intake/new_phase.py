"""From the keys of a resume or a fork to the run's phases: those it has had, and a new one."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from slicewise.data.sources import absolute, renamed
from slicewise.spec.config import Config, DataConfig
from slicewise.spec.config_file import KEYS, SOURCES, flatten, make_config
from slicewise.spec.errors import InputError
from slicewise.spec.phases import PHASE_KEY, held_as, read_phases
from slicewise.spec.sources import names_in

Keys = Mapping[str, Any]
# Whether a section's `train` has the sources and the shares that the run had in a step.
SameData = Callable[[DataConfig, int], bool]
# For each key that a start has given: that start's step, and whether it gave `phases` too.
Marks = dict[str, list[Any]]

_PHASE_KEYS = [key for key in KEYS if PHASE_KEY.fullmatch(key)]
_FOLLOWING = {
    "data.prompt_field": "data.field",
    **{prefix: prefix for prefix in ("model.rope_scaling.", "model.local_rope_scaling.")},
}


class Typed(NamedTuple):
    """Which keys a command gives."""

    keys: Collection[str]
    overrides: Collection[str]  # those of them that are not from its config file

    def is_for_now(self, key: str) -> bool:
        """A key that stands beside `phases` describes the first phase. Any other is meant from the
        next step on."""
        beside = "phases" in self.overrides or ("phases" in self.keys and key not in self.overrides)
        return key in self.keys and not beside

    def marks(self, step: int) -> Marks:
        return {key: [step, "phases" in self.keys] for key in _PHASE_KEYS if self.is_for_now(key)}


class Continued(NamedTuple):
    keys: dict[str, Any]  # `phases`, and the keys that a phase can set, as the first one had them
    marks: Marks


def checked_phases(phases: Any) -> list[dict[str, Any]]:
    try:
        return read_phases(phases, Config)
    except ValueError as error:
        raise InputError(f"phases {error}") from None


def with_sources(keys: Keys, rename: Callable[[str], str]) -> dict[str, Any]:
    """With other names for the data, in every phase."""
    found = dict(keys)
    for key in SOURCES:
        if found.get(key) and isinstance(found[key], str | list | dict):
            found[key] = renamed(found[key], lambda name: rename(str(name)))
    if found.get("phases"):
        found["phases"] = [with_sources(one, rename) for one in checked_phases(found["phases"])]
    return found


def source_names(keys: Keys) -> list[str]:
    """In every phase."""
    everywhere = [keys, *checked_phases(keys.get("phases") or ())]
    sources = (one.get(key) for one in everywhere for key in SOURCES)
    return [str(name) for source in sources if source for name in names_in(source)]


def continued(
    saved: Config,
    step: int,
    marks: Marks,
    keys: Keys,
    typed: Typed,
    forks: bool,
    same_data: SameData | None = None,
) -> Continued:
    """`keys` are the command's over the saved ones, for a start after `step`.

    A key that is given just as the last time changes nothing, so the same command resumes alike,
    whichever phases have begun since. Without `same_data`, other names are taken for other data.
    """
    first = _values(saved)
    phases = {0: first} | {one.after: dict(one.changes) for one in saved.phases if one.after < step}

    def held(key: str, value: Any, after: int) -> bool:
        """Whether the run had this value in the step after that one. If so, it takes its words."""
        then = saved.at(after + 1)
        same = _equal(key, value, _values(then)[key])
        if not same and key == "data.train" and same_data:
            data = DataConfig.model_validate(then.data.model_dump() | {"train": value})
            same = same_data(data, after + 1)
        if same and key == "data.train":
            phases[max(at for at in phases if at <= after and key in phases[at])][key] = value
        return same

    has_phases = "phases" in typed.keys
    if forks and not has_phases:
        marks = {}
    # A branch with data of its own leaves its parent's later phases, whatever it gives for that.
    leaves = forks and not has_phases and bool(typed.marks(step))
    for one in checked_phases(keys.get("phases", ())):
        if (after := one.pop("after")) >= step:
            phases |= {} if leaves else {after: one}
            continue
        for key, value in one.items():
            if not held(key, value, after) and (same_data or key != "data.train"):
                raise InputError(
                    f"phases has {key}={value} after step {after:,}, and the run has reached step "
                    f"{step:,} without that; put it after step {step:,}, or branch with run.fork"
                )

    def given_before(key: str, value: Any) -> bool:
        after, had_phases = marks.get(key, (0, None))
        if had_phases != has_phases:
            return False
        if after < step:
            return held(key, value, after)
        return key in phases.get(after, {}) and _equal(key, value, phases[after][key])

    usual, marks, changes, given = _values(Config()), dict(marks), {}, {}
    for key in (key for key in _PHASE_KEYS if key in keys or key in typed.keys):
        value = _checked(key, keys[key]) if key in keys else usual[key]
        if not typed.is_for_now(key) and held(key, value, 0):
            continue
        given[key] = value
        if given_before(key, value):
            continue
        marks[key] = [step, has_phases]
        if held(key, value, step - 1):
            phases.get(step, {}).pop(key, None)
        elif key == "run.seed" and not forks:
            raise InputError(
                f"run.seed={value} (was {saved.at(step).run.seed}) would shuffle the data anew; "
                "undo it to resume, or choose another run.dir, with run.fork for a branch"
            )
        else:
            changes[key] = value
    # Those of the others stay whose defaults would follow from a change.
    for leader, followers in _FOLLOWING.items():
        if any(key.startswith(leader) for key in changes):
            changes |= {key: x for key, x in given.items() if key.startswith(followers)}
    if changes:
        phases[step] = phases.get(step, {}) | changes
    later = [{"after": at, **phases[at]} for at in sorted(phases) if at and phases[at]]
    return Continued(first | {"phases": later or None}, marks)


def describe_phase(config: Config, after: int) -> list[str]:
    """What changes after that step."""
    old, new = (_values(config.at(step)) for step in (after, after + 1))
    own = next((phase.changes for phase in config.phases if phase.after == after), {})
    changed = [key for key in own if not _equal(key, new[key], old[key])]
    was = {key: f" (was {x})" for key, x in old.items() if not isinstance(x, list | dict)}
    return [f"{key}={_text(new[key])}{was.get(key, '')}" for key in changed]


def _values(config: Config) -> dict[str, Any]:
    keys = flatten(config.model_dump(mode="json", include={"run", "data", "model"}))
    return {key: keys.get(key) for key in _PHASE_KEYS}


def _checked(key: str, value: Any) -> Any:
    try:
        return held_as(key, value, Config)
    except ValueError:
        make_config({key: value})  # which has the usual words for it
        raise


def _equal(key: str, first: Any, second: Any) -> bool:
    if key == "data.train":
        return renamed(first, absolute) == renamed(second, absolute)
    return bool(first == second)


def _text(value: Any) -> str:
    return str(value).replace("'", "") if isinstance(value, list | dict) else str(value)
