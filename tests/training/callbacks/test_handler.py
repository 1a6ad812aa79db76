import pytest

import jaxtrain
from tests.training import toy


@pytest.mark.parametrize(
    "wrong, right",
    [
        ("on_epoch_begin", "on_train_epoch_begin"),
        ("on_epoch_end", "on_train_epoch_end"),
        ("on_batch_begin", "on_train_batch_begin"),
        ("on_batch_end", "on_train_batch_end"),
        ("on_validation_begin", "on_evaluate_begin"),
        ("on_validation_end", "on_evaluate_end"),
        ("on_before_optimizer_step", "on_before_optimizers_step"),
    ],
)
def test_a_method_that_is_no_hook_is_refused_with_the_right_name(wrong, right):
    callback = type("Old", (jaxtrain.Callback,), {wrong: lambda self, trainer: None})()
    with pytest.raises(jaxtrain.ConfigError, match=f"{wrong} is not a hook.*mean {right}"):
        jaxtrain.CallbackHandler([callback], None)


def test_a_class_or_a_bare_function_is_refused():
    for wrong in (jaxtrain.EarlyStopping, print):
        with pytest.raises(jaxtrain.ConfigError, match="instance"):
            jaxtrain.CallbackHandler([wrong], None)


def test_a_hook_with_another_trainers_arguments_is_refused_before_it_fires():
    class Old(jaxtrain.Callback):
        def on_train_end(self, trainer, pl_module):
            pass

    with pytest.raises(jaxtrain.ConfigError, match=r"Old.*pl_module.*on_train_end\(trainer\)"):
        jaxtrain.CallbackHandler([Old()], None)
    with pytest.raises(jaxtrain.ConfigError, match=r"on_evaluate_end\(trainer, results\)"):
        jaxtrain.on("on_evaluate_end")(lambda trainer: None)


def test_a_lone_callback_needs_no_list():
    history = toy.History()
    toy.trainer(history).fit(steps=1)
    assert list(history["train/loss"]) == [1]


class Remember(jaxtrain.Callback):
    def __init__(self, value=None, name=""):
        self.value, self.callback_name = value, name

    def on_save_checkpoint(self, trainer):
        return self.value

    def on_load_checkpoint(self, trainer, state):
        self.value = state


def test_state_goes_by_callback_name_whatever_the_order():
    saved = jaxtrain.CallbackHandler([Remember(1, "a"), Remember(2, "b")], None).collect_state()
    b, new, a = Remember(name="b"), Remember("fresh", "c"), Remember(name="a")
    jaxtrain.CallbackHandler([b, new, a], None).restore_state(saved)
    assert (a.value, b.value, new.value) == (1, 2, "fresh")


def test_state_that_cannot_be_stored_names_its_callback():
    with pytest.raises(jaxtrain.CheckpointError, match=r"odd\.on_save_checkpoint.*object"):
        jaxtrain.CallbackHandler([Remember(object(), "odd")], None).collect_state()


def test_functions_run_every_once_or_when_and_count_across_a_resume(tmp_path):
    calls = {"every": [], "once": [], "when": []}
    filters = {"every": 3, "once": 5, "when": lambda trainer: trainer.batch_idx == 1}

    def attach(name):
        record = lambda trainer, metrics: calls[name].append(trainer.step)  # noqa: E731
        return jaxtrain.on("on_train_batch_end", **{name: filters[name]})(record)

    for steps in (4, 9):
        toy.trainer(list(map(attach, filters)), tmp_path).fit(steps=steps)
    assert calls == {"every": [3, 6, 9], "once": [5], "when": [2, 5, 8]}


@pytest.mark.parametrize(
    "hook, options",
    [
        ("on_epoch_end", {}),
        (print, {}),  # The decorator without its brackets.
        ("on_train_end", {"every": 0}),
        ("on_train_end", {"every": 2, "once": 1}),
    ],
)
def test_a_wrong_hook_or_filter_is_refused(hook, options):
    with pytest.raises(jaxtrain.ConfigError):
        jaxtrain.on(hook, **options)
