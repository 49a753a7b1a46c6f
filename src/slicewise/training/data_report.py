"""What a run says of its data before it trains: its phases, and how often each source is read."""

from slicewise.data.instalments import Instalments
from slicewise.data.run_data import RunData
from slicewise.data.store import Synthetic
from slicewise.families.source import Source, Trained
from slicewise.intake.new_phase import describe_phase
from slicewise.report.terminal import amount
from slicewise.spec.config import Config
from slicewise.training.report import example_facts, skipped_facts


def phase_changes(data: RunData, after: int) -> list[str]:
    return describe_phase(data.config, after) + data.mixtures.added(after)


def new_in_phase(data: RunData, before: Config) -> list[str]:
    """What a start changes at its first step, beyond what the run had written ahead."""
    done = data.mixtures.done
    written = describe_phase(before, done)
    return [change for change in phase_changes(data, done) if change not in written]


def data_facts(data: RunData, step: int) -> dict[str, str]:
    """For a start in the phase of this step. Epochs are those at the run's end."""
    mixtures, config, epochs = data.mixtures, data.config, data.epochs()
    left = [mix for mix in mixtures.all if mixtures.at(step).after <= mix.after < config.steps]
    names, lines, repeats = _names(data), {}, []
    for mix in left:
        shares, spans = mix.shares, data.train_set(mix.after + 1).spans
        for (number, share), span in zip(shares.items(), spans, strict=True):
            size = f"{amount(span.tokens)} tokens, {epochs[number]:.3g} epochs"
            if isinstance(span.store, Synthetic):
                size, epochs[number] = "random tokens, never repeated", 0
            elif isinstance(store := span.store, Instalments):
                size = (
                    f"about {amount(store.all_tokens)} tokens, {epochs[number]:.3g} epochs; "
                    f"streamed, with {amount(store.fetched_tokens)} fetched"
                )
            part = f"{share * 100:.3g}% " if len(mixtures.all) == 1 and len(shares) > 1 else ""
            lines[number] = f"{part}{names[number]}: {size}"
    if len(lines) > 1:
        repeats = [f"{names[n]} is read {epochs[n]:.3g} times" for n in lines if epochs[n] > 1.005]
    facts = {
        "Phases": _phases(data, names) if len(mixtures.all) > 1 or config.phases else "",
        "Data": "\n".join(lines.values()),
        "Repeated": "\n".join(repeats),
        "Evaluation": _evaluation(data, step),
    }
    corpora = data.corpora(step)
    more = skipped_facts(corpora) | example_facts(corpora, config.at(step).data)
    return {name: text for name, text in facts.items() if text} | more


def replay_facts(base: Source | None, data: RunData) -> dict[str, str]:
    """For a new run that loads another, which has been trained on the same data."""
    if not isinstance(base, Trained):
        return {}
    theirs = str(base.folder.sources() or base.folder.info()["data_fingerprint"]["train"])
    ours = (source.groups[0] for source in data.mixtures.sources.all)
    if not any(group.sizes and group.fingerprint in theirs for group in ours):
        return {}
    return {
        "Note": f"{base.name} was trained on this data, and model.load reads it from the start,\n"
        "with a new optimizer. To go on where that run was, give in its place\n"
        f"run.fork={base.folder.saved[base.step]}"
    }


def _names(data: RunData) -> dict[int, str]:
    """As this command has them, where it names them."""
    found = dict(enumerate(source.names[0] for source in data.mixtures.sources.all))
    return found | {
        n: groups[0].parts[0].name for n, groups in data.mixtures.sources.opened.items()
    }


def _phases(data: RunData, names: dict[int, str]) -> str:
    lines = []
    for mix in (mix for mix in data.mixtures.all if mix.after < data.config.steps):
        steps, config = data.phase_of(mix.after + 1), data.config.at(mix.after + 1)
        shares, scaling = mix.shares, config.model.rope_scaling
        sources = (f"{share * 100:.3g}% " * (share < 1) + names[n] for n, share in shares.items())
        rope = "" if scaling.type == "none" else f", RoPE by {scaling.type} x {scaling.factor:g}"
        lines.append(
            f"steps {steps.start:,} to {steps[-1]:,}: {config.data.batch_size:,} x "
            f"{config.data.seq_len:,} tokens of {', '.join(sources)}{rope}"
        )
    unreached = [after for after in data.config.phase_starts if after >= data.config.steps]
    return "\n".join(
        [*lines, *(f"after step {after:,}: past the run's end" for after in unreached)]
    )


def _evaluation(data: RunData, step: int) -> str:
    scored, corpus = data.eval_set(step), data.mixtures.evaluation
    tokens = f"{amount(sum(span.tokens for span in scored.spans))} tokens"
    if not corpus:
        place = "the end of" if data.config.data.version == 1 else "all over"
        text = f"{tokens} held out from {place} the data, since data.eval is not set"
        after = data.yardstick(step).after
        if any(
            not mix.equals(data.yardstick(step)) for mix in data.mixtures.all if mix.after > after
        ):
            text += f"\neval_loss weights the sources as step {after + 1:,} did"
        return text
    text = f"{', '.join(part.name for part in corpus.parts)}: {tokens}, each once"
    trained = {store for group in data.corpora(step)[:-1] for store in group.stores}
    return text + "; this is training data, and not held out" * bool(trained & {*corpus.stores})
