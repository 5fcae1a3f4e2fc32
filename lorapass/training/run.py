"""A whole run, from checking its input to saving its adapter."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lorapass
from lorapass.config.plan import Plan
from lorapass.data.prompts import Prompts
from lorapass.data.readers.pipes import is_pipe
from lorapass.errors import PlanError
from lorapass.notices import notice
from lorapass.training.base_revision import base_at_revision
from lorapass.training.checkpoint.checkpoints import Checkpoint
from lorapass.training.checkpoint.differences import check_ranks_agree, check_resumable, settings_of
from lorapass.training.inputs import RunInputs, check_data, read_inputs
from lorapass.training.interruption import Interruption
from lorapass.training.job.job_file import report_other_inputs
from lorapass.training.ranks import Ranks
from lorapass.training.reporting.observer import Observer, Outcome
from lorapass.training.reporting.tracker_clients import require_clients
from lorapass.training.resuming import data_defaults
from lorapass.training.run_folder import RunFolder
from lorapass.training.samples.prompts import check_sample_prompts, read_sample_prompts
from lorapass.training.schedule import warmup_steps
from lorapass.training.settings import TrainingSettings
from lorapass.training.system_prompt import SYSTEM_PROMPT_FILE
from lorapass.training.tasks.choice import choose_objective, make_task
from lorapass.training.tasks.rewards import Rewards
from lorapass.utils.collector import without_garbage_collection
from lorapass.utils.text import count_of


def check_before_launch(settings: TrainingSettings, plan: Plan, out: Path) -> TrainingSettings:
    """Run the checks that need no torch, so that no rank starts in vain.

    The settings that it returns have their objective.
    """
    folder = RunFolder(out, settings.overwrite, settings.resume)
    with contextlib.ExitStack() as cleanup:
        _open_folder(settings, folder, cleanup)
        objective = choose_objective(settings, plan, folder)
        settings = dataclasses.replace(settings, objective=objective, seed=plan.seed)
        check_data(settings, plan.world_size)
        if settings.sample_prompts is not None and not is_pipe(settings.sample_prompts):
            read_sample_prompts(settings)
    return settings


def train(
    settings: TrainingSettings,
    plan: Plan,
    out: Path,
    observer: Observer | None = None,
    is_quant_chosen: bool = True,
    fingerprints: Mapping[str, str] | None = None,
) -> Outcome:
    """Do one rank's part of `lorapass train`. Cheap checks come first, and weights load last.

    `is_quant_chosen` says whether the user has said how to quantize the base. `fingerprints` are
    those in the job file of a run that this one is to repeat.
    """
    observer = observer or Observer()
    folder = RunFolder(out, settings.overwrite, settings.resume)
    with Ranks(plan) as ranks, contextlib.ExitStack() as cleanup:
        ranks.on_first(lambda: _open_folder(settings, folder, cleanup))
        objective = ranks.on_first(functools.partial(choose_objective, settings, plan, folder))
        settings = dataclasses.replace(settings, objective=objective, seed=plan.seed)
        if ranks.count == 1:
            check_data(settings, ranks.count)
        rewards = _load_rewards(settings, ranks)
        prompts = ranks.on_first(functools.partial(read_sample_prompts, settings))

        with without_garbage_collection():
            from lorapass.distributed.devices import choose_device

        device = choose_device(settings.device, ranks.count, "--device ")
        checkpoint = ranks.on_first(lambda: _newest(folder)) if settings.resume else None
        settings = dataclasses.replace(settings, model=base_at_revision(settings, checkpoint))
        defaults = ranks.on_first(functools.partial(data_defaults, checkpoint, settings))
        settings = defaults.applied_to(settings)
        inputs = _read_inputs(settings, observer)
        settings, inputs = _with_interval_of_evaluation(settings, inputs, observer)
        check_ranks_agree(ranks.gather(inputs.record))
        if inputs.processor and plan.pp > 1:
            raise PlanError("--pp cannot divide a model that reads images: use --tp or --dp")
        if prompts:
            ranks.on_first(functools.partial(check_sample_prompts, prompts, settings, inputs))
        if settings.reward:
            ranks.on_first(functools.partial(_check_rewards, rewards, inputs))
        if checkpoint is not None:
            now = settings_of(plan, inputs.full_record)
            ranks.on_first(functools.partial(check_resumable, checkpoint, now))

        from lorapass.capture.dynamo import watching_traces
        from lorapass.execution.describe import describe
        from lorapass.training.checkpoint.optimizer_state import restore_adapter
        from lorapass.training.checks.end_tokens import check_end_tokens_learnable
        from lorapass.training.checks.memory import check_memory
        from lorapass.training.loop import TrainingLoop
        from lorapass.training.samples.sampler import Sampler
        from lorapass.training.session import Session

        is_quant_chosen = is_quant_chosen or checkpoint is not None
        ranks.on_first(
            lambda: check_memory(inputs, settings, plan, device, is_quant_chosen=is_quant_chosen)
        )
        model = _load_model(settings, plan, device, observer, inputs.images_for(checkpoint))
        if checkpoint is None:
            ranks.on_first(lambda: check_end_tokens_learnable(inputs, plan))
        else:
            restore_adapter(checkpoint, model)
        check_ranks_agree(ranks.gather(inputs.full_record))
        ranks.on_first(lambda: report_other_inputs(fingerprints or {}, inputs.full_record))
        observer.status(describe(model))
        ranks.relay_notices()
        if folder.is_replacing:
            observer.status(f"the earlier run stays for now; this one writes to {folder.working}")
        with Interruption(ranks) as interruption:
            task = make_task(model, settings, plan.seed, inputs, rewards, ranks)
            loop = TrainingLoop(
                task, settings, plan.seed, inputs.examples, inputs.held_out, interruption
            )
            sampler = Sampler(model, prompts, settings, inputs) if prompts else None
            session = Session(loop, settings, plan, inputs, folder, ranks, sampler)
            cleanup.callback(session.close)
            if checkpoint is not None:
                observer.status(f"resuming after step {checkpoint.step}, from {checkpoint.path}")
                session.restore(checkpoint)
                del checkpoint  # It holds a copy of every tensor.
            with watching_traces(observer.trace_started, observer.trace_ended):
                session.train(observer)
            outcome = session.finish()
            ranks.on_first(cleanup.close)
            ranks.on_first(lambda: observer.ended(outcome))
        return outcome


def _open_folder(
    settings: TrainingSettings, folder: RunFolder, cleanup: contextlib.ExitStack
) -> None:
    require_clients(settings.trackers)
    cleanup.enter_context(folder)
    if settings.sample_prompts is not None:
        folder.check_room_for_samples()


def _load_rewards(settings: TrainingSettings, ranks: Ranks) -> Rewards | None:
    """The reward functions, on rank 0 alone: they may be costly, or random."""
    loaded: list[Rewards] = []
    if flags := settings.reward:
        ranks.on_first(lambda: loaded.append(Rewards(flags)))
    return next(iter(loaded), None)


def _check_rewards(rewards: Rewards | None, inputs: RunInputs) -> None:
    for prompts in (inputs.examples, inputs.held_out):
        if rewards is not None and isinstance(prompts, Prompts):
            rewards.check_columns(prompts.columns)


def _read_inputs(settings: TrainingSettings, observer: Observer) -> RunInputs:
    with without_garbage_collection():  # This imports transformers and Dynamo.
        from lorapass.training.starting_adapter import adapter_fingerprint

    inputs = read_inputs(settings)
    start = {"adapter_fingerprint": settings.adapter and adapter_fingerprint(settings.adapter)}
    inputs = dataclasses.replace(inputs, record=inputs.record | start)
    for examples in (inputs.examples, inputs.held_out):
        if examples is not None:
            observer.status(examples.summary())
    if inputs.examples.system_prompt is not None:
        observer.status(
            f"all rows have one system prompt, which the run keeps in {SYSTEM_PROMPT_FILE} for "
            "generate, chat and evaluate. If it is private, leave that file out of an upload"
        )
    if inputs.processor and settings.image_settings is None:
        observer.status("--image-settings can give each image fewer tiles or pixels, for speed")
    steps = inputs.record["steps"]
    if warmup_steps(settings.warmup, steps) > steps:
        notice(
            f"--warmup {settings.warmup:g} outlasts the run's {steps} steps, so the learning rate "
            "never reaches --lr: lower --warmup"
        )
    return inputs


def _with_interval_of_evaluation(
    settings: TrainingSettings, inputs: RunInputs, observer: Observer
) -> tuple[TrainingSettings, RunInputs]:
    """A run that compares its evaluations needs more than the one after its last step."""
    if settings.eval_every is not None or not settings.compares_evaluations:
        return settings, inputs
    every = settings.interval_for_comparing(inputs.examples.count)
    observer.status(f"evaluating after every {count_of(every, 'step')}; --eval-every changes that")
    return (
        dataclasses.replace(settings, eval_every=every),
        dataclasses.replace(inputs, record=inputs.record | {"eval_every": every}),
    )


def _load_model(
    settings: TrainingSettings, plan: Plan, device: Any, observer: Observer, images: bool | None
) -> Any:
    from lorapass.training.starting_adapter import load_with_adapter

    if settings.adapter is None:
        return lorapass.load(settings.model, plan, images=images, device=device)
    base = "unquantized" if plan.quant == "none" else f"in {plan.quant}"
    observer.status(f"starting from the adapter in {settings.adapter}, with the base {base}")
    return load_with_adapter(settings, settings.adapter, plan, device, images or None)


def _newest(folder: RunFolder) -> Checkpoint | None:
    checkpoint = folder.checkpoints.newest()
    if checkpoint is None:
        notice(f"{folder.path} has no checkpoint yet, so the run starts at step 1")
    return checkpoint
