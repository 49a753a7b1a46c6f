"""`slicewise prepare`."""

from slicewise.cli.shared import Json, Settings, command, read_config
from slicewise.report.terminal import plural


def prepare(settings: Settings = None, as_json: Json = False) -> None:
    """Tokenize data ahead of time, which train does when it must.

    \b
    Example:
      slicewise prepare 'data.train=corpus/*.parquet' data.tokenizer=openai-community/gpt2
    """
    with command(as_json) as output:
        data = read_config(settings).data
        from slicewise.data.corpus import open_corpora, tokenizer_for
        from slicewise.data.store import TokenStore
        from slicewise.training.report import example_facts, skipped_facts

        tokenizer = tokenizer_for(data)
        corpora = open_corpora(data, tokenizer, tokenizer.size, output.progress)
        stores = {
            span.store.folder: (part.name, span.store.manifest)
            for corpus in corpora
            for part, span in zip(corpus.parts, corpus.spans, strict=True)
            if isinstance(span.store, TokenStore)
        }
        for folder, (name, manifest) in stores.items():
            size = f"{plural(manifest.documents, 'document')}, {plural(manifest.tokens, 'token')}"
            output.say(f"{name}: {size}, in {folder}")
        if facts := skipped_facts(corpora) | example_facts(corpora, data):
            output.facts(facts)
        if not stores:
            output.say("synthetic data needs no preparing")
        output.result(
            {
                "documents": sum(manifest.documents for _, manifest in stores.values()),
                "tokens": sum(manifest.tokens for _, manifest in stores.values()),
                "stores": [str(folder) for folder in stores],
            }
        )
