"""GRPO's steps against those of TRL's own trainer, which is given the same completions."""

import shutil

import numpy as np
import pytest
from grpo_support import SGD, set_up, train
from model_support import export
from safetensors.numpy import load_file
from support import column

from slicewise.extend import register_reward
from slicewise.spec.grpo import GrpoOptions
from slicewise.training.rollouts import Sampler

pytestmark = pytest.mark.slow
THEIR_NAMES = {
    "generations": "num_generations",
    "eval_generations": "num_generations_eval",
    "max_tokens": "max_completion_length",
    "iterations": "num_iterations",
}
RATE, STEPS = 0.005, 2
# With two updates, the second has ratios other than 1, some of them clipped, and a KL above 0.
VARIANTS = {
    "dapo": dict(temperature=1.3),
    "grpo": dict(loss_type="grpo", iterations=2, beta=0.3, temperature=0.7, epsilon_high=0.28),
    "dr_grpo": dict(
        loss_type="dr_grpo",
        scale_rewards="none",
        iterations=2,
        epsilon=0.002,
        mask_truncated_completions=True,
    ),
    "gspo": dict(
        importance_sampling_level="sequence",
        loss_type="grpo",
        scale_rewards="batch",
        iterations=2,
        epsilon=0.05,
        beta=0.3,
    ),
}


def letters(completion_ids, **others):
    return [sum(ids) % 3 if ids[0] % 5 else None for ids in completion_ids]


def length(completion_ids, target, **others):
    return [len(ids) * n / 8 for ids, n in zip(completion_ids, target, strict=True)]


def test_the_defaults_are_those_of_trl():
    theirs = pytest.importorskip("trl").GRPOConfig.__dataclass_fields__
    for name, field in GrpoOptions.model_fields.items():
        if name not in ("rewards", "reward_weights", "answer_field", "pattern"):
            assert field.default == theirs[THEIR_NAMES.get(name, name)].default, name


def trl_run(options, rollouts, targets):
    """The logs of its steps. It leaves its weights in `theirs`."""
    datasets, torch, transformers, trl = map(
        pytest.importorskip, ("datasets", "torch", "transformers", "trl")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("start")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [tokenizer.decode(prompt) for groups in rollouts for prompt in groups]
    answers = [{tokenizer.decode(p): own for p, own in groups.items()} for groups in rollouts]

    class Given(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            own = answers[self.state.global_step // options.get("iterations", 1)]
            found = [own[tokenizer.decode(ids)][n % 4].ids for n, ids in enumerate(prompt_ids)]
            return found, None, None

    arguments = trl.GRPOConfig(
        "trl",
        **{THEIR_NAMES.get(name, name): value for name, value in options.items()},
        **dict(num_generations=4, max_completion_length=16, reward_weights=[1, 0.5]),
        **dict(per_device_train_batch_size=16, shuffle_dataset=False, max_steps=STEPS),
        **dict(optim="sgd", learning_rate=RATE, lr_scheduler_type="constant", max_grad_norm=0),
        **dict(use_cpu=True, bf16=False, logging_steps=1, save_strategy="no", report_to=[]),
        model_init_kwargs={"dtype": torch.float64},  # so that all of the rounding is ours
    )
    rows = datasets.Dataset.from_list([{"prompt": one, "target": targets(one)} for one in prompts])
    trainer = Given("start", [letters, length], arguments, rows, processing_class=tokenizer)
    trainer.train()
    trainer.model.save_pretrained("theirs")
    return trainer.state.log_history[:STEPS]


@pytest.mark.parametrize("name", VARIANTS)
def test_losses_gradients_and_metrics_are_those_of_trl(name, monkeypatch):
    pytest.importorskip("trl")
    options, rollouts, sample = VARIANTS[name], [], Sampler.sample

    def watched(self, model, prompts, *arguments):
        found = sample(self, model, prompts, *arguments)
        rollouts.append(dict(zip(map(tuple, prompts), found, strict=True)))
        return found

    monkeypatch.setattr(Sampler, "sample", watched)
    register_reward("letters", letters)
    register_reward("length", length)
    keys = [*set_up(), *SGD, f"optim.lr={RATE}", f"run.steps={STEPS}", "run.dir=run"]
    keys += ["objective.rewards=letters,length", "objective.reward_weights=1,0.5"]
    train(*keys, *(f"objective.{key}={value}" for key, value in options.items()))
    export("run", "ours")
    shutil.copytree("ours", "start")
    shutil.copy("base/model.safetensors", "start")
    logs = trl_run(options, rollouts[1:-1], lambda prompt: int(prompt[-2]) % 2)

    lengths = [len(one.ids) for group in rollouts[1].values() for one in group]
    assert min(lengths) <= 2 and max(lengths) == 16
    # TRL logs those of a rollout only in its first step, and for GSPO counts clipped sequences.
    of_steps = {"loss": "loss", "grad_norm": "grad_norm", "kl": "kl"}
    of_steps |= {"clip_ratio": "clip_ratio/region_mean"} if name != "gspo" else {}
    of_rollouts = {
        "reward": "reward",
        "reward_letters": "rewards/letters/mean",
        "frac_reward_zero_std": "frac_reward_zero_std",
        "completion_length": "completions/mean_length",
        "frac_truncated": "completions/clipped_ratio",
    }
    of_rollouts |= {} if options.get("mask_truncated_completions") else {"entropy": "entropy"}
    for names, every in ((of_steps, 1), (of_rollouts, options.get("iterations", 1))):
        for ours, theirs in names.items():
            expected = [one.get(theirs) for one in logs[::every]]
            share = 1e-5 if ours == "grad_norm" else None  # which is well above 1
            assert column("run", ours)[::every] == pytest.approx(expected, share, 1e-5), ours
    assert name == "dapo" or column("run", "clip_ratio")[1] > 0
    assert max(column("run", "logprob_gap")) < 1e-5
    # The steps' mean gradient, from how far each weight has moved, less the rounding of that.
    start, ours, theirs = (load_file(f"{x}/model.safetensors") for x in ("start", "ours", "theirs"))
    for path, x in theirs.items():
        assert np.abs(x - start[path]).max() / (RATE * STEPS) > 1e-3
        error = np.abs(ours[path] - x) - np.spacing(np.abs(ours[path]))
        assert error.max() / (RATE * STEPS) < 1e-5, path
