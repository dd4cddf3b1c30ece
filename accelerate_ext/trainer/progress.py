"""The bar of a bucketed trainer."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from rankwise.progress import Bar, Limits, MakeWay, Tally
from rankwise.progress.tally import logged_value

# The bar has rows or figures of its own for these.
_NOT_AS_VALUES = ("epoch", "total_flos", "train_runtime", "train_samples_per_second", "train_steps_per_second")


class GlobalProgressBar(ProgressCallback):
    """One bar for the job, on global rank zero. It adds no collective.

    A bucketed trainer shows it in place of the stock bar, unless `disable_tqdm` is set. Give one among the `callbacks`
    only to change its options. Each log is still printed, above the bar. Off a terminal it prints plain lines.

    Args:
        per_node: Whether each node shows a bar.
        interval: Off a terminal, the most seconds between plain lines.
        unit: What to call the lengths, such as "frames". By default whole numbers are tokens, and others seconds.

    Example:
        >>> trainer = bucketed(SFTTrainer)(model, arguments, callbacks=[GlobalProgressBar(unit="frames")])
    """

    def __init__(self, *, per_node: bool = False, interval: float = 30.0, unit: str | None = None) -> None:
        super().__init__()
        self._per_node = per_node
        self._interval = interval
        self._unit = unit
        self._training: Bar | None = None
        self._evaluation: Bar | None = None
        self._make_way: MakeWay | None = None
        self._logged: dict[str, Any] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.close()
        self._make_way = MakeWay()
        self._logged = {}

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._training is not None:  # only now, so that the last epoch's line holds its evaluation
            self._training.end_epoch()

    def on_step_begin(self, args: Any, state: Any, *_: Any, train_dataloader: Any, **__: Any) -> None:
        self._end_evaluation()
        if self._training is not None and not self._training.is_between_epochs:
            return
        first = train_dataloader.step
        total = Limits(state.max_steps).epoch_total(
            steps=state.global_step,
            batches=first.number - 1,
            epoch_batches=first.total,
            accumulation=args.gradient_accumulation_steps,
        )
        epoch = Tally(f"Epoch {first.epoch}", total, first.number - 1)
        if self._training is None:
            self._training = self._bar(state, epoch, Tally.of_run(state.global_step, state.max_steps))
            self._training.values = self._logged.copy
            self._training.unit = self._unit or train_dataloader.source.unit
        else:
            self._training.begin_epoch(epoch)

    def on_step_end(self, args: Any, state: Any, *_: Any, train_dataloader: Any, **__: Any) -> None:
        if self._training is not None:
            step = train_dataloader.step
            self._training.advance(step.number, steps=state.global_step, batches=[step])

    on_substep_end = on_step_end

    def on_prediction_step(self, args: Any, state: Any, *_: Any, eval_dataloader: Any = None, **__: Any) -> None:
        if self._evaluation is None:
            title = "Evaluation" if self._training is None else "Validation"
            self._evaluation = self._bar(state, Tally(title, _length(eval_dataloader)))
        tally = self._evaluation.tally
        self._evaluation.advance(tally.count + 1)
        if tally.count == tally.total:
            self._end_evaluation()

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if self._training is None or not self._is_shown(state):
            return
        printed = {name: value for name, value in logs.items() if name != "total_flos"}
        print({name: self._printed(value) for name, value in printed.items()}, flush=True)  # as the stock bar does
        for name, value in printed.items():
            if name not in _NOT_AS_VALUES and not name.startswith("rankwise/") and not isinstance(value, str):
                self._logged[name] = value

    def close(self, *_: Any, **__: Any) -> None:
        """Leaves the final figures. The Trainer calls no hook after an error, so the run calls this itself."""
        self._end_evaluation()
        if self._training is not None:
            self._training.close()
            self._training = None
        if self._make_way is not None:
            self._make_way.close()
            self._make_way = None

    def _end_evaluation(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    on_evaluate = on_predict = _end_evaluation
    on_train_end = close

    def _bar(self, state: Any, tally: Tally, run: Tally | None = None) -> Bar:
        return Bar(tally, run=run, interval=self._interval, shown=self._is_shown(state))

    def _is_shown(self, state: Any) -> bool:
        return state.is_local_process_zero if self._per_node else state.is_world_process_zero

    def _printed(self, value: Any) -> Any:
        if isinstance(value, str) and len(value) > self.max_str_len:
            return f"{value[: self.max_str_len]}..."
        return logged_value(value) if isinstance(value, float) else value


def replace_stock_bar(trainer: Any) -> None:
    """Puts our bar where the Trainer has put its own. Any other bar that the user gave is left alone."""
    callbacks = trainer.callback_handler.callbacks
    is_given = any(isinstance(callback, GlobalProgressBar) for callback in callbacks)
    stock = [callback for callback in callbacks if type(callback) in (DEFAULT_PROGRESS_CALLBACK, PrinterCallback)]
    if stock and is_given:
        callbacks.remove(stock[-1])
    elif stock and not trainer.args.disable_tqdm:
        callbacks[callbacks.index(stock[-1])] = GlobalProgressBar()


def close_bar(trainer: Any) -> None:
    """Call when `train` ends, in whatever way."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, GlobalProgressBar):
            callback.close()


def _length(dataloader: Any) -> int | None:
    try:
        return len(dataloader)
    except TypeError:
        return None
