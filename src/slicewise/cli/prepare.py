"""`slicewise prepare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from slicewise.cli.shared import Json, Output, Settings, command, read_config, read_request
from slicewise.report.terminal import plural
from slicewise.spec.sources import names_in

if TYPE_CHECKING:
    from slicewise.data.corpus import Corpus
    from slicewise.data.shares import Share
    from slicewise.data.sources import Part
    from slicewise.data.tokenizer import Tokenizer
    from slicewise.spec.config import Config, DataConfig

    Opened = list[tuple[DataConfig, list[Corpus]]]  # each phase's

Shard = Annotated[
    str | None,
    typer.Option(metavar="I/N", help="Tokenize share I of N, counted from 0, beside the others."),
]
_NAMED_SHARES = 8


def prepare(settings: Settings = None, shard: Shard = None, as_json: Json = False) -> None:
    """Tokenize data ahead of time, which train does when it must.

    \b
    Examples:
      slicewise prepare 'data.train=corpus/*.parquet' data.tokenizer=openai-community/gpt2
      slicewise prepare data.train=corpus data.cache=s3://lab/cache --shard 0/64
    """
    with command(as_json) as output:
        from slicewise.data.corpus import tokenizer_for
        from slicewise.data.named_store import tokenizer_keys
        from slicewise.data.shares import Share

        share = None if shard is None else Share.parse(shard)
        config = read_config(settings)
        if "tokenizer" not in config.data.model_fields_set:
            own = {key.removeprefix("data."): v for key, v in tokenizer_keys(config.data).items()}
            config = config.replace("data", **own)
        tokenizer = tokenizer_for(config.data)
        if share:
            _one_share(config, tokenizer, share, output)
        elif _may_stream(config):
            _report(_for_the_run(settings, output), output)
        else:
            _report(_whole(config, tokenizer, output), output)


def _may_stream(config: "Config") -> bool:
    """With no length, the data is wanted whole."""
    sections = (config.at(after + 1).data for after in config.phase_starts)
    on_hub = any(name.startswith("hf://") for data in sections for name in names_in(data.train))
    return on_hub and not config.run.model_fields_set.isdisjoint({"steps", "tokens"})


def _for_the_run(settings: Settings, output: Output) -> "Opened":
    from slicewise.intake.with_data import with_data, with_tokenizer

    request, data = with_data(*with_tokenizer(read_request(settings)), output.progress)
    streamed = data.mixtures.sources.instalments.values()
    corpora = data.mixtures.corpora() + [one for each in streamed for one in each.corpora[1:]]
    return [(request.config.data, corpora)]


def _sources(config: "Config") -> list[tuple["DataConfig", list[list["Part"]]]]:
    """Each phase that has other data, with its parts. `data.eval` goes with the first."""
    from slicewise.data.sources import train_and_eval_parts

    sections = [config.at(after + 1).data for after in config.phase_starts]
    distinct = {repr((one.train, one.field, one.prompt_field)): one for one in sections}
    return [
        (data, [*train_and_eval_parts(data)][: 1 if number else 2])
        for number, data in enumerate(distinct.values())
    ]


def _whole(config: "Config", tokenizer: "Tokenizer", output: Output) -> "Opened":
    from slicewise.data.corpus import open_parts
    from slicewise.data.records import RecordKind

    how = tokenizer, tokenizer.size, output.progress, RecordKind.of(config)
    return [(data, open_parts(parts, data, *how)) for data, parts in _sources(config)]


def _report(phases: "Opened", output: Output) -> None:
    from slicewise.data.store import TokenStore
    from slicewise.training.report import example_facts, skipped_facts

    stores = {
        (span.store.folder, span.store.fingerprint): (part.name, span.store.manifest)
        for _, corpora in phases
        for corpus in corpora
        for part, span in zip(corpus.parts, corpus.spans, strict=True)
        if isinstance(span.store, TokenStore)
    }
    for (folder, _), (name, manifest) in stores.items():
        documents = f"{plural(manifest.documents, 'document')}, " if manifest.counted else ""
        output.say(f"{name}: {documents}{plural(manifest.tokens, 'token')}, in {folder}")
    for data, corpora in phases:
        if facts := skipped_facts(corpora) | example_facts(corpora, data):
            output.facts(facts)
    if not stores:
        output.say("synthetic data needs no preparing")
    manifests = [manifest for _, manifest in stores.values()]
    counted = all(manifest.counted for manifest in manifests)
    output.result(
        {
            "documents": sum(manifest.documents for manifest in manifests) if counted else None,
            "tokens": sum(manifest.tokens for manifest in manifests),
            "stores": [str(folder) for folder, _ in stores],
            "finished": True,
        }
    )


def _one_share(config: "Config", tokenizer: "Tokenizer", share: "Share", output: Output) -> None:
    from slicewise.data.prepare import Preparation
    from slicewise.data.records import RecordKind

    every = [
        (part.name, Preparation(part, part.config(data), tokenizer, share, RecordKind.of(config)))
        for data, sources in _sources(config)
        for parts in sources
        for part in parts
        if part.files
    ]
    stores = {one.folder: (name, one) for name, one in every if not one.is_named}
    results = []
    for folder, (name, one) in stores.items():
        results.append(done := one.do_share(output.progress))
        size = f"{plural(done.documents, 'document')}, {plural(done.tokens, 'token')}"
        output.say(f"{name}, share {share}: {size}")
        if done.waiting:
            named = ", ".join(map(str, done.waiting[:_NAMED_SHARES]))
            more = ", ..." * (len(done.waiting) > _NAMED_SHARES)
            left = plural(len(done.waiting), "more share")
            output.say(f"The store {folder} waits for {left}: {named}{more}")
        else:
            output.say(f"The store is finished, in {folder}")
    if not stores:
        output.say("This data needs no preparing")
    output.result(
        {
            "documents": sum(done.documents for done in results),
            "tokens": sum(done.tokens for done in results),
            "stores": [str(folder) for folder in stores],
            "finished": not any(done.waiting for done in results),
        }
    )
