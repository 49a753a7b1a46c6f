"""What a run tells its user, from before the first step to the end, and what `compile` finds."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from slicewise.data.corpus import Corpus
from slicewise.data.packing import Examples
from slicewise.data.records import Records
from slicewise.report.terminal import Terminal, amount, plural
from slicewise.runs.goodput import on_goodput
from slicewise.spec.config import Config, DataConfig
from slicewise.spec.mesh import bubble, describe_mesh, microbatches, stages
from slicewise.spec.parameters import active_parameters, adapter_table, parameter_count
from slicewise.spec.plugins import plugin_options
from slicewise.spec.schedule import learning_rate

_NOISE = 0.01  # nats, between one evaluation and the next
_OVERLONG = {"trim": "keep only the answers that fit", "refuse": "can't be trained on"}


def model_facts(config: Config) -> dict[str, str]:
    model, optim = config.model, config.optim
    adapters = sum(one.size for one in adapter_table(model, config.lora).values())
    lora = f"rank {config.lora.rank}, {adapters:,} parameters; the rest are frozen"
    if config.lora.base_dtype != "auto":
        lora += f", in {config.lora.base_dtype}"
    if tokens := config.lora.tokens:
        ids = ", ".join(map(str, tokens[:8])) + ", ..." * (len(tokens) > 8)
        lora += f"\nthe rows of {plural(len(tokens), 'token')} train too (lora.tokens={ids})"
    experts = (
        f"{model.experts_per_token} of {model.experts} in "
        f"{plural(len(model.sparse_layers), 'layer')}, "
        f"{active_parameters(model):,} parameters a token"
    )
    ramp = ", ".join(f"{size:,} from step {before + 1:,}" for before, size in config.data.ramp)
    shape = f" of {config.data.batch_size:,} x {config.data.seq_len:,} tokens"
    epochs = f", for run.epochs={config.run.epochs:g}" if config.run.epochs else ""
    return {
        "Model": f"{parameter_count(model):,} parameters: {plural(model.layers, 'layer')}, "
        f"width {model.width}, {plural(model.heads, 'head')}, MLP {model.mlp_width:,}, "
        f"vocabulary {model.vocab_size:,}",
        **({"Bigrams": f"hashed into {model.bigram_rows:,} rows"} if model.bigram_rows else {}),
        **({"Experts": experts} if model.sparse_layers else {}),
        **({"From": model.load} if model.load else {}),
        **({"LoRA": lora} if adapters else {}),
        "Steps": f"{config.steps:,}{'' if config.phases else shape}, "
        f"{amount(config.tokens_by(config.steps))} tokens in all{epochs}",
        **({"Batch ramp": ramp} if config.data.ramp_steps else {}),
        "Optimizer": f"{optim.name}, rate {optim.lr:g}, "
        f"{plural(optim.warmup_steps, 'warm-up step')}, {optim.schedule} schedule",
    }


def mesh_facts(config: Config, shape: Mapping[str, int]) -> dict[str, str]:
    facts, count = {"Mesh": describe_mesh(shape)}, stages(shape)
    if count > 1:
        parts, interleave = microbatches(config, shape), config.compute.interleave
        facts["Pipeline"] = (
            f"{count} stages, {parts} {'microbatches' if parts > 1 else 'microbatch'}, "
            f"{plural(interleave, 'virtual stage')} each: "
            f"a bubble of {bubble(config, shape):.1%}"
        )
    if every := config.diloco.sync_every:
        slices = plural(shape["dcn_data"], "slice")
        facts["DiLoCo"] = f"{slices}, with an outer step every {plural(every, 'step')}"
        if config.diloco.streams:
            facts["DiLoCo"] += f" for each of {config.diloco.fragments} fragments"
    return facts


def rate_facts(before: Config, config: Config, step: int) -> dict[str, str]:
    """Where a new length or schedule makes the rate jump as a run goes on."""
    last = learning_rate(before.optim, step, before.steps)
    usual = learning_rate(before.optim, step + 1, before.steps)
    now = learning_rate(config.optim, step + 1, config.steps)
    if math.isclose(now, usual, rel_tol=0.05) or math.isclose(now, last, rel_tol=0.05):
        return {}
    return {"Rate": f"goes from {last:.3g} to {now:.3g} at step {step + 1:,}"}


def example_facts(corpora: list[Corpus], data: DataConfig) -> dict[str, str]:
    spans = [span for corpus in corpora for span in corpus.spans if isinstance(span, Examples)]
    if not spans:
        return {}
    text = f"{sum(len(span.ranges) for span in spans):,}, with the loss on the answers only"
    for span in (span for span in spans if isinstance(span, Records)):
        stored: Any = span.store
        if left_out := stored.manifest.documents // span.kind.documents - len(span.ranges):
            text += f"\n{left_out:,} more {span.kind.format.unusable}, and are left out"
    if overlong := sum(int((span.lengths > data.seq_len).sum()) for span in spans):
        fate = "are cut in pieces" if data.version == 1 else _OVERLONG[data.overlong]
        if isinstance(spans[0], Records) and data.overlong == "trim":
            fate = "are left out"
        text += (
            f"\n{overlong:,} are longer than data.seq_len={data.seq_len}, and {fate}; "
            f"{max(corpus.longest_example for corpus in corpora)} would hold all"
        )
    return {"Examples": text}


def skipped_facts(corpora: list[Corpus]) -> dict[str, str]:
    names = [file.name for corpus in corpora for part in corpus.parts for file in part.skipped]
    if not names:
        return {}
    shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    why = "empty, not data, of another split or in data.eval"
    return {"Skipped": f"{plural(len(names), 'file')}, {why}: {shown}"}


def step_remark(row: Mapping[str, Any], tokens_per_second: float, config: Config) -> str:
    # Where there is a reward, the loss is near 0 however well the run goes.
    key = "reward" if "reward" in row else "loss"
    remark = (
        f"step {row['step']:,}/{config.steps:,}  {key} {row[key]:.3f}  "
        f"{amount(tokens_per_second)} tokens/s"
    )
    return remark + (f"  MFU {row['mfu']:.1%}" if row["mfu"] else "")


def show_result(result: Mapping[str, Any], config: Config, terminal: Terminal) -> None:
    learnt = [("loss", "loss", ".4f"), ("eval_loss", "evaluation loss", ".4f")]
    score, sign, best = "evaluation loss", 1, "lowest"
    if "eval_reward" in result:
        learnt = [("reward", "reward", ".4f"), ("eval_reward", "held-out reward", ".4f")]
        score, sign, best = "held-out reward", -1, "highest"
    parts = [
        f"{label} {result[key]:{form}}"
        for key, label, form in (
            *learnt,
            ("tokens_per_second", "tokens/s", ",.0f"),
            ("mfu", f"MFU ({config.run.flops_convention})", ".1%"),
            ("emfu", f"EMFU ({config.run.flops_convention})", ".1%"),
        )
        if result.get(key) is not None
    ]
    ending = "Reached eval.target_loss" if result["status"] == "reached_target" else "Finished"
    terminal.say(f"{ending} at step {result['steps']:,}: {', '.join(parts)}", style="bold")
    if (initial := result.get("initial_eval_loss")) is not None:
        terminal.say(f"Before training, the {score} was {sign * initial:z.4f}")
    if _overfitted(result):
        terminal.say(
            f"The {score} was {best} at step {result['best_step']:,}, at "
            f"{sign * result['best_eval_loss']:z.4f}. That checkpoint is kept, and is the one to "
            "use"
        )
    if result["goodput"]:
        terminal.paragraph(on_goodput(result))


def show_next_steps(result: Mapping[str, Any], config: Config, terminal: Terminal) -> None:
    folder = config.run.dir or result["dir"]
    run = model = shlex.quote(folder)
    if _overfitted(result):
        model = shlex.quote(f"{folder.rstrip('/')}/checkpoints/{result['best_step']}")
    steps = result["steps"] if config.run.epochs or config.model.load else config.steps
    longer = f"{shlex.quote(folder.rstrip('/') + '/config.yaml')} run.steps={2 * steps}"
    if result["status"] == "reached_target":
        longer += " eval.target_loss=null"
    commands = {
        "  Sample": f"slicewise generate {model} --prompt TEXT",
        "  Evaluate": f"slicewise eval {model} --data PATH",
        **({} if config.model.embeds_pairs else {"  Export": f"slicewise export {model} DIR"}),
        **({} if _overfitted(result) else {"  Train longer": f"slicewise train {longer}"}),
        "  See curves": f"{shlex.quote(folder.rstrip('/') + '/report.html')}, "
        f"or tensorboard --logdir {run}",
    }
    for name in commands.keys() - {"  See curves"}:
        options = plugin_options(with_tasks=name == "  Train longer")
        commands[name] = " ".join([commands[name], *map(shlex.quote, options)])
    if config.data.train in ("stdlib", "synthetic") and not config.phases:
        commands["  Use your text"] = "slicewise train data.train=PATH"
    terminal.say("\nNext", style="bold")
    terminal.facts(commands)


def _overfitted(result: Mapping[str, Any]) -> bool:
    last, best = result["eval_loss"], result["best_eval_loss"]
    return None not in (last, best) and last > best + _NOISE


def show_compiled(result: Mapping[str, Any], terminal: Terminal) -> None:
    capacity, state = f"{result['capacity_gib']:.0f} GiB", f"{result['state_gib']:,.2f} GiB"
    needed = f"{result['hbm_gib']:,.2f} GiB of" if result["hbm_gib"] else "more than"
    terminal.say(
        f"\n{'Fits' if result['fits'] else 'Does not fit'}: each chip needs {needed} its "
        f"{capacity}, with {state} of weights and optimizer state",
        style="bold",
    )
    for phase in result.get("phases", ()):
        size = f"{phase['hbm_gib']:,.2f} GiB" if phase["hbm_gib"] else "too much"
        terminal.say(f"  The phase from step {phase['after'] + 1:,} needs {size}")
    if result["host_gib"]:
        terminal.say(f"It also keeps {result['host_gib']:,.2f} GiB in its host's memory")
    for advice in result["advice"]:
        terminal.say(f"  Try {advice}")
    if collectives := result["collectives"]:
        terminal.say()
        terminal.table(("Collective", "Size", "Times", "In a step"), [*map(_row, collectives)])
    terminal.say(f"\nCompiled in {result['compile_seconds']:.0f} s. Nothing was run.")
    if result["saved"]:
        terminal.say(f"To train without compiling, add compute.executable={result['saved']}")


def _row(one: Mapping[str, Any]) -> list[str]:
    name, size = f"{one['network'].upper()} {one['kind']}", one["bytes"]
    return [name, _size(size), f"{one['times_per_step']:,}", _size(size * one["times_per_step"])]


def _size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size} B"
