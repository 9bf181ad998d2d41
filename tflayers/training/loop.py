"""What `tf-train` does: epochs of steps, each followed by a checkpoint and the scores."""

from __future__ import annotations

import time

from tflayers.config.loading import Config
from tflayers.errors import Error, located
from tflayers.files import scratch_prefix
from tflayers.runtime.objective import objectives_of, ports_of
from tflayers.training.checkpoints import load_network, restore_optimizer, save_checkpoint
from tflayers.training.display import Display, clock
from tflayers.training.history import History
from tflayers.training.reading import Reader
from tflayers.training.scoring import Tally, score_dataset, scoring_reader, spell_scores
from tflayers.training.trainer import NonFiniteLoss, Trainer


def train(config: Config, display: Display) -> None:
    """Trains up to `num_epochs`, from the last checkpoint if there is one."""
    settings, history = config.settings, History(config.model)
    with located(config.path):
        if settings.task != "train":
            raise Error(
                f"the setting 'task' is {settings.task!r}, but this trains. Use a `tflayers` command for the rest."
            )
        if settings.num_epochs is None:
            raise Error("the setting 'num_epochs' is missing. Add one, such as num_epochs = 10.")
        rate = settings.rate_of(history.last_epoch + 1)
        ports = ports_of(objectives_of(config.plan, for_training=True))
    reader = Reader(config, "train", ports)
    scored = [scoring_reader(config, name) for name in config.datasets if name != "train"]
    last = history.last_epoch
    # A run that ended between a checkpoint and its scores left them out.
    unscored = [one for one in scored if last and f"{one.name}_score" not in history.scores.get(last, {})]
    if last >= settings.num_epochs and not unscored:
        display.say(f"Nothing to do: {history.checkpoint(last)} exists, and num_epochs is {settings.num_epochs}.")
        return
    with scratch_prefix(history.path) as probe:  # an unwritable folder should not cost an epoch
        open(probe, "wb").close()

    net = load_network(config, history.checkpoint(last) if last else None)
    clipping = {
        "gradient_clip": settings.gradient_clip,
        "gradient_clip_global_norm": settings.gradient_clip_global_norm,
    }
    trainer = Trainer(net, config.optimizer, rate, **clipping)
    display.say(f"Training {config.plan.num_params:,} parameters on {len(reader.dataset):,} sequences.")
    if last:
        display.say(f"Resuming after epoch {last}, from {history.checkpoint(last)}.")
        if not restore_optimizer(history.checkpoint(last), trainer):
            display.warn(f"{history.checkpoint(last)} has no state for this optimizer, so that starts anew")
        for one in unscored:
            history.record(last, scores := score_dataset(net, one, display))
            display.say(f"epoch {last}: {spell_scores(scores)}")

    start = time.monotonic()
    for epoch in range(last + 1, settings.num_epochs + 1):
        title = f"epoch {epoch}/{settings.num_epochs}"
        trainer.epoch, trainer.learning_rate = epoch, settings.rate_of(epoch)
        try:
            scores = _train_epoch(
                trainer, reader, epoch, title, display, skip=not settings.stop_on_nonfinite_train_score
            )
        except NonFiniteLoss as error:
            kept = f"The last checkpoint, {history.checkpoint(epoch - 1)}, is whole." if epoch > 1 else ""
            raise Error(f"epoch {epoch}: {error} {kept}".rstrip()) from error
        history.record(epoch, {"learning_rate": trainer.learning_rate, **scores})
        save_checkpoint(history.checkpoint(epoch), trainer)
        history.epochs.append(epoch)
        for one in scored:
            scores |= score_dataset(net, one, display)
        history.record(epoch, scores)
        elapsed = time.monotonic() - start
        remaining = elapsed / (epoch - last) * (settings.num_epochs - epoch)
        display.say(f"{title}: {spell_scores(scores)} ({clock(elapsed)} elapsed, {clock(remaining)} remaining)")
    best = history.choose(None)
    kind = "last" if history.scores.get(best, {}).get("dev_score") is None else "best"
    display.say(f"Done. The {kind} epoch is {best}: {history.checkpoint(best)}")


def _train_epoch(
    trainer: Trainer, reader: Reader, epoch: int, title: str, display: Display, *, skip: bool
) -> dict[str, float]:
    groups, tally, skipped = reader.epoch(epoch), Tally(trainer.objectives), 0
    with display.progress(title, sum(map(len, groups))) as advance, reader.batches(groups) as batches:
        for batch in batches:
            try:
                tally.add(trainer.step_on(batch)[1], batch)
            except NonFiniteLoss as error:
                skipped += 1
                if not skip or skipped == len(groups):
                    raise
                display.warn(f"a batch is skipped: {error}")
            advance(batch.size, f"score {tally.score:.4f}")
    for report in tally.reports():
        display.warn(report)
    return tally.results("train") | ({"train_skipped_batches": skipped} if skipped else {})
