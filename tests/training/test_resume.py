import shutil
import signal

import pytest

import jaxtrain
from jaxtrain.training.checkpoints import folders
from jaxtrain.training.checkpoints.layout import saved_steps
from tests.training import toy
from tests.training.resumable import (
    At,
    Killed,
    arrays,
    events,
    lines,
    outcome,
    raising,
    sending,
    trainer,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(trainer(tmp_path_factory.mktemp("unbroken")))


def kill(run_dir, step, *extra, hook="on_train_batch_end", **checkpoint):
    with pytest.raises(Killed):
        trainer(run_dir, *extra, At(hook, step, raising(Killed())), **checkpoint).fit(11)


@pytest.mark.parametrize(
    ("hook", "step", "saved"),
    [
        ("on_train_batch_end", 5, []),
        ("on_train_batch_end", 6, [5]),
        ("on_save_model", 10, [5]),
        ("on_evaluate_end", 11, [5, 10]),
    ],
)
def test_a_kill_changes_nothing(tmp_path, unbroken, hook, step, saved):
    kill(tmp_path, step, hook=hook)
    assert saved_steps(tmp_path) == saved
    assert outcome(trainer(tmp_path)) == unbroken


def test_a_kill_between_a_line_and_its_save_with_a_torn_line(tmp_path, unbroken):
    kill(tmp_path, 8, hook="on_save_model", every=4)
    assert saved_steps(tmp_path) == [4] and 8 in toy.logged(tmp_path, "train/loss")
    for path in (tmp_path / "metrics.jsonl", *tmp_path.glob("tensorboard/*")):
        path.write_bytes(path.read_bytes()[:-9])
    assert outcome(trainer(tmp_path)) == unbroken


def test_means_cover_a_window_that_a_kill_cut_and_tensorboard_reads_them(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    kill(tmp_path, 9)
    losses = [loss for loss, *_ in outcome(trainer(tmp_path))[1]]
    means = {4: sum(losses[:4]) / 4, 8: sum(losses[4:8]) / 4, 11: sum(losses[8:]) / 3}
    assert toy.logged(tmp_path, "train/loss") == pytest.approx(means)
    shown = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, pytest.approx(event.value)) for event in shown] == [*means.items()]


@pytest.mark.parametrize(
    ("hook", "step", "number", "ended"),
    [
        ("on_train_batch_begin", 6, signal.SIGTERM, 7),
        ("on_train_batch_end", 8, signal.SIGINT, 8),
        ("on_evaluate_begin", 6, signal.SIGTERM, 6),
        ("on_train_batch_end", 11, signal.SIGTERM, 11),
        ("on_save_model", 11, signal.SIGINT, 11),
    ],
)
def test_a_signal_finishes_the_step_and_saves(tmp_path, unbroken, hook, step, number, ended):
    handler = signal.getsignal(number)
    with pytest.raises(jaxtrain.Interrupted) as caught:
        trainer(tmp_path, At(hook, step, sending(number))).fit(11)
    assert (caught.value.signal_number, saved_steps(tmp_path)[-1]) == (number, ended)
    assert (ended in toy.logged(tmp_path, "val/loss")) == (hook == "on_save_model")
    assert signal.getsignal(number) is handler
    assert outcome(trainer(tmp_path)) == unbroken


def test_a_run_that_is_ended_where_a_signal_left_it_logs_and_evaluates_there(tmp_path):
    with pytest.raises(jaxtrain.Interrupted):
        trainer(tmp_path / "a", At("on_train_batch_end", 7, sending(signal.SIGTERM))).fit(11)
    assert outcome(trainer(tmp_path / "a"), 7) == outcome(trainer(tmp_path / "b"), 7)


@pytest.mark.parametrize(
    ("hook", "step", "saved"),
    [
        ("on_fetch_data_begin", 7, 7),
        ("on_evaluate_end", 9, 9),
        ("on_train_batch_end", 7, 5),
        ("on_train_epoch_end", 9, 5),
    ],
)
def test_an_error_saves_only_at_a_boundary_and_fit_can_be_called_again(
    tmp_path, unbroken, hook, step, saved
):
    made = trainer(tmp_path, At(hook, step, raising(KeyError("mine"))))
    with pytest.raises(KeyError, match="mine"):
        made.fit(11)
    assert saved_steps(tmp_path)[-1] == saved
    assert outcome(made) == unbroken


def test_a_logger_that_fails_loses_no_line(tmp_path, unbroken):
    class Failing(At, jaxtrain.Logger):
        pass

    with pytest.raises(OSError, match="full"):
        trainer(tmp_path, Failing("log", 8, raising(OSError("full")))).fit(11)
    assert outcome(trainer(tmp_path)) == unbroken


def test_fit_after_an_error_before_any_save_loses_no_figure(tmp_path, unbroken):
    made = trainer(tmp_path, At("on_train_batch_end", 3, raising(KeyError())))
    with pytest.raises(KeyError):
        made.fit(11)
    found = outcome(made)
    assert (found[0], *found[2:]) == (unbroken[0], *unbroken[2:])


def test_a_second_fit_keeps_what_was_changed_and_logged_in_between(tmp_path):
    made = trainer(tmp_path)
    before = toy.weights(made.fit(3))
    made.state = made.state.replace(lr_scale=0.0)
    made.log({"between": 1})
    assert (toy.weights(made.fit(4)) == before).all()
    assert (
        lines(tmp_path).count((3, "between", 1)) == events(tmp_path).count((3, "between", 1)) == 1
    )


def test_what_hooks_log_stands_once_through_resumes(tmp_path):
    def logging_from_hooks():
        hooks = ["on_after_trainer_initialized", "on_load_model", "on_train_begin", "on_train_end"]
        return [jaxtrain.on(h)(lambda trainer, h=h: trainer.log({h: 1})) for h in hooks]

    kill(tmp_path, 9, *logging_from_hooks())
    made = trainer(tmp_path, *logging_from_hooks(), At("on_train_batch_end", 9, raising(Killed())))
    with pytest.raises(Killed):
        made.fit(11)
    made.fit(11)
    for read in (lines, events):
        assert [(step, key) for step, key, _ in read(tmp_path) if key.startswith("on_")] == [
            (0, "on_after_trainer_initialized"),
            (0, "on_train_begin"),
            (5, "on_load_model"),
            (5, "on_train_begin"),
            (11, "on_train_end"),
        ]
        assert [step for step, key, _ in read(tmp_path) if key == "train/loss"] == [4, 8, 11]


def test_early_stopping_counts_through_a_resume_and_a_stopped_run_stays_stopped(tmp_path):
    def callbacks(patience=4):
        scores = toy.Scripted(5, 4, 3, *[3.5] * 8)
        return scores, jaxtrain.EarlyStopping("error", patience=patience)

    kill(tmp_path, 6, *callbacks())
    for patience, ended in [(4, 7), (4, 7), (5, 8)]:
        scores, stopping = callbacks(patience)
        assert int(trainer(tmp_path, scores, stopping).fit(11).step) == ended
        assert stopping.best == 3
    assert list(toy.logged(tmp_path, "val/loss")) == [3, 6, 7, 8]


def test_two_callbacks_of_one_class_get_their_own_state_back(tmp_path):
    def pair():
        return [jaxtrain.EarlyStopping("error", mode) for mode in ("min", "max")]

    trainer(tmp_path, toy.Scripted(1, 9), *pair()).fit(2)
    lowest, highest = pair()
    trainer(tmp_path, toy.Scripted(1, 9), lowest, highest).fit(2)
    assert (lowest.best, highest.best) == (1, 9)


def test_a_resume_reads_no_earlier_batch_and_repeats_no_hook(tmp_path):
    kill(tmp_path, 6)
    fetched, begun = [], []
    made = trainer(
        tmp_path,
        jaxtrain.on("on_fetch_data_end")(lambda trainer: fetched.append(trainer.batch_step)),
        jaxtrain.on("on_train_epoch_begin")(lambda trainer: begun.append(trainer.step)),
        At("on_sanity_check_begin", 5, raising(AssertionError())),
    )
    made.fit(7)
    assert (fetched, begun) == ([5, 6], [6])


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    kill(run_dir := tmp_path_factory.mktemp("killed"), 11)
    return run_dir


@pytest.fixture
def run(killed, tmp_path):
    """A run with checkpoints at steps 5 and 10, away from where it was written."""
    return shutil.copytree(killed, tmp_path / "run")


def largest(folder):
    return max(folder.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)


DAMAGE = {
    "truncated": lambda folder: largest(folder).write_bytes(largest(folder).read_bytes()[:-20]),
    "zeroed": lambda folder: largest(folder).write_bytes(bytes(largest(folder).stat().st_size)),
    "a bit of the format": lambda folder: (folder / "checkpoint.json").write_text(
        (folder / "checkpoint.json").read_text().replace('"format": 2', '"format": 3')
    ),
    "no info": lambda folder: (folder / "checkpoint.json").unlink(),
    "empty sums": lambda folder: (folder / "checksums.json").write_text(""),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_written_again(run, unbroken, caplog, kind):
    DAMAGE[kind](run / "checkpoints/10")
    assert outcome(trainer(run)) == unbroken
    assert "10 is damaged" in caplog.text and (run / "checkpoints/10.damaged").is_dir()
    again = trainer(run.with_name("again"))
    again.load_checkpoint(run, 10)
    assert int(again.state.step) == 10


def test_with_every_checkpoint_damaged_the_run_refuses_and_touches_nothing(run):
    for step in (5, 10):
        DAMAGE["zeroed"](run / f"checkpoints/{step}")
    before = lines(run), events(run)
    for _ in range(2):
        with pytest.raises(jaxtrain.CheckpointError, match="Every checkpoint"):
            trainer(run).fit(11)
    assert (lines(run), events(run)) == before


@pytest.mark.parametrize("name", ["run.json", "checkpoints/10/checkpoint.json"])
def test_a_newer_format_is_refused_by_name(run, name):
    (run / name).write_text('{"format": 3, "jaxtrain": "9.1"}')
    (run / "checkpoints/10/checksums.json").unlink()
    folders.seal(run / "checkpoints/10")
    with pytest.raises(jaxtrain.CheckpointError, match=r"format 3, written by jaxtrain 9\.1"):
        trainer(run).fit(11)
    assert saved_steps(run) == [5, 10]


def test_what_a_kill_inside_a_save_leaves_is_tidied(run, unbroken):
    shelf = run / "checkpoints"
    shutil.copytree(shelf / "10", shelf / "10.partial")
    shutil.copytree(shelf / "10", shelf / "10.orbax-checkpoint-tmp")
    shutil.copytree(shelf / "5", shelf / "deleted/3")
    (shelf / "10").rename(shelf / "10.replaced")
    (shelf / "5").rename(shelf / "5.deleted")
    (shelf / "007").write_text("someone's notes")
    assert outcome(trainer(run)) == unbroken
    assert sorted(path.name for path in shelf.iterdir()) == ["007", "10", "11"]


def test_a_checkpoint_from_a_hook_goes_on_in_another_folder(tmp_path, unbroken):
    saving = At("on_train_epoch_end", 6, lambda trainer: trainer.save_checkpoint(tmp_path / "c"))
    trainer(tmp_path / "a", saving).fit(6)
    made = trainer(tmp_path / "b")
    made.load_checkpoint(tmp_path / "c")
    assert outcome(made)[:2] == unbroken[:2]
    assert lines(tmp_path / "b") == unbroken[2][-len(lines(tmp_path / "b")) :]


def test_going_back_within_a_run_is_refused_before_anything_is_loaded(run):
    made = trainer(run)
    before = arrays(made.state)
    with pytest.raises(jaxtrain.ConfigError, match="later than step 5"):
        made.load_checkpoint(run, 5)
    assert arrays(made.state) == before


def test_another_mesh_goes_on_from_the_same_arrays(tmp_path):
    saved = arrays(toy.trainer([], tmp_path, val_loader=None).fit(2))
    wide = toy.trainer([], tmp_path, val_loader=None, mesh=jaxtrain.make_mesh(data=4))
    assert arrays(wide.fit(2)) == saved
    assert int(wide.fit(3).step) == 3
