"""Wrappers hide nothing: not a function's arguments, nor a module's mode or device."""

import warnings
from dataclasses import replace
from functools import partial, wraps

import numpy as np
import pytest

import redkey
from redkey.targets import loading
from redkey_properties.frameworks.modules import device_of
from redkey_spec.configs.presets import tiny
from redkey_spec.errors import Caution

SIZES = {"vocab_size": 50, "max_length": 8}
# TorchScript is deprecated, but users still bring models that were made with it.
scripted = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.:DeprecationWarning")


def result(subject, claim):
    results = redkey.check(subject, claims=claim, profile="quick").results
    return next(found for found in results if found.claim == claim)


def cautions(subject):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result(subject, "output.shape")
    return [str(item.message) for item in caught if item.category is Caution]


def reads_padding(ids, keep=None):
    return np.eye(50)[ids] + np.eye(50)[ids].mean(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("model", "passed"),
    [
        (lambda *args, **kwargs: reads_padding(*args, **kwargs), "keep=keep"),
        (lambda ids, **kwargs: reads_padding(ids), "keep=keep"),
        (lambda ids, attention_mask=None, **kwargs: reads_padding(ids), "attention_mask=keep"),
        (lambda ids, mask=None: reads_padding(ids), "mask=keep"),
        (lambda ids, key_padding_mask=None: reads_padding(ids), "key_padding_mask=~keep"),
    ],
)
def test_the_skip_gives_a_line_that_passes_keep(model, passed):
    skip = result(redkey.Encoder(model, **SIZES), "padding.unread")
    line = f"lambda ids, keep: model(ids, {passed})"
    assert (skip.verdict, f"`{line}`" in skip.message) == ("skipped", True)
    wrapped = redkey.Encoder(eval(line, {"model": model}), **SIZES)
    assert result(wrapped, "padding.unread").verdict == "fail"


def test_native_code_gets_the_line_and_a_function_without_a_mask_does_not():
    assert "lambda ids, keep" in result(redkey.Encoder(max, **SIZES), "padding.unread").message
    maskless = redkey.Encoder(lambda ids: ids, **SIZES)
    assert "lambda" not in result(maskless, "padding.unread").message


def test_a_needed_mask_under_another_name_is_refused_with_the_line():
    with pytest.raises(redkey.UsageError, match=r"target, attention_mask=source_keep\)"):
        redkey.EncoderDecoder(lambda source, target, attention_mask: target, **SIZES)


@pytest.mark.parametrize("padding", ["right", "left", "both"])
def test_padding_that_can_not_be_told_is_warned_of(padding):
    untold = redkey.Encoder(lambda ids: reads_padding(ids), **SIZES)
    assert untold.padding == "right"
    assert cautions(untold) == cautions(replace(untold, name="a copy")) == []
    declared = replace(untold, padding=padding)
    (caution,) = cautions(declared)
    assert f'padding="{padding}"' in caution
    assert cautions(replace(declared, pad_id=0)) == []
    assert cautions(replace(declared, forward=reads_padding)) == []
    assert cautions(redkey.Decoder(untold.forward, **SIZES, pad_id=0, padding=padding))


def test_padding_declared_to_the_command_is_warned_of(tmp_path):
    path = tmp_path / "untold.py"
    path.write_text(
        "import redkey\n"
        "model = redkey.Decoder(lambda ids: ids[..., None] / 2, vocab_size=9, max_length=4)"
    )
    (subject,) = loading.load(str(path), loading.Loading({"padding": "left"}))
    assert 'padding="left"' in cautions(subject)[0]


# With torch


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def module(torch):
    class ReadsPadding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(50, 4)

        # TorchScript lists the first argument too, whatever its name.
        def forward(this, ids: torch.Tensor, keep: torch.Tensor | None = None):
            return this.table(ids) + this.table(ids).mean(1, keepdim=True)

    return ReadsPadding().eval()


@pytest.fixture
def wrap(torch, tmp_path):
    """Applies wrappers by name, the innermost first."""

    def compile_in_place(module):
        module.compile(backend="eager", dynamic=True)
        return module

    def reloaded(module):
        torch.jit.save(torch.jit.script(module), tmp_path / "module.pt")
        return torch.jit.load(tmp_path / "module.pt")

    wrappers = {
        "compile": partial(torch.compile, backend="eager", dynamic=True),
        "compile_in_place": compile_in_place,
        "parallel": torch.nn.DataParallel,
        "distributed": torch.nn.parallel.DistributedDataParallel,
        "script": torch.jit.script,
        "reloaded": reloaded,
        "trace": lambda m: torch.jit.trace(m, (torch.ones(1, 2).long(), torch.ones(1, 2).bool())),
        "forward": lambda module: module.forward,
        "call": lambda module: module.__call__,
        "partial": partial,
        "decorated": lambda inner: wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs)),
        "lambda": lambda inner: lambda ids, keep=None: inner(ids, keep),
    }

    def wrap(function, names):
        for name in names.split():
            function = wrappers[name](function)
        return function

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield wrap
    torch.distributed.destroy_process_group()
    torch.compiler.reset()


NESTINGS = [
    *("compile", "compile_in_place", "parallel", "distributed", "script", "reloaded", "trace"),
    *("compile parallel", "parallel compile", "compile distributed", "distributed compile"),
    *("parallel distributed compile parallel", "script parallel", "parallel compile_in_place"),
    *("compile forward", "parallel forward", "distributed compile forward", "reloaded forward"),
    *("forward compile", "parallel forward compile", "lambda compile", "compile forward lambda"),
    *("partial", "parallel partial", "compile forward partial", "parallel partial compile"),
    *("script forward partial", "call", "parallel decorated"),
]


@pytest.mark.peer
@pytest.mark.slow
@scripted
@pytest.mark.parametrize("names", NESTINGS)
def test_a_wrapped_module_is_seen_as_it_is(module, wrap, names):
    subject = redkey.Encoder(wrap(module, names), **SIZES, arrays="torch", padding="left")
    assert set(subject.extras["forward"]) == {"keep"}
    assert str(device_of(subject.forward)) == "cpu"
    assert cautions(subject) == []  # though a new DataParallel is itself in training mode
    assert result(subject, "padding.unread").verdict == "fail"
    (caution,) = cautions(replace(subject, forward=wrap(module.train(), names)))
    assert "training mode" in caution


@pytest.mark.peer
@pytest.mark.slow
def test_every_function_is_seen_through(torch, module, wrap):
    class Step(torch.nn.Linear):
        def forward(self, scale, ids, state, keep=None, *, positions, flag=False): ...

    step = partial(wrap(Step(1, 1), "parallel compile"), 2.0, flag=True)
    subject = redkey.Decoder(module, step=step, **SIZES, arrays="torch")
    assert subject.extras["step"] == {"keep": False, "positions": True}
    assert "training mode" in cautions(subject)[0]
    criterion = torch.nn.CrossEntropyLoss()
    assert cautions(replace(subject, step=None, loss=lambda x, y: criterion(module(x), y))) == []


@pytest.mark.peer
@scripted
def test_a_scripted_function_names_its_arguments(torch):
    @torch.jit.script
    def forward(ids: torch.Tensor, keep: torch.Tensor):
        return ids * keep

    assert redkey.Encoder(forward, **SIZES).extras["forward"] == {"keep": True}


@pytest.mark.peer
def test_a_module_that_merely_holds_another_is_no_wrapper(torch, module):
    class Outer(torch.nn.Module):
        def forward(self, ids, positions=None): ...

    outer = Outer()
    outer.module = module
    assert redkey.Encoder(outer, **SIZES).extras["forward"] == {"positions": False}


@pytest.mark.peer
@pytest.mark.parametrize("listing", ["named_parameters", "state_dict"])
def test_a_lazy_module_gets_verdicts(torch, listing):
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.LazyLinear(8)).eval()
    counted = {"parameters": dict(getattr(model, listing)()), "config": tiny("gpt2")}
    subject = redkey.Decoder(model, **SIZES, arrays="torch", **counted)
    assert "has no shape yet" in result(subject, "parameters.count").message
    assert result(subject, "causal.no_future").verdict == "pass"
    assert "It has 472 parameters" in result(subject, "parameters.count").message


# With transformers


@pytest.fixture
def small(torch):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def build(class_name, **changes):
        model_class = getattr(transformers, class_name)
        torch.manual_seed(0)
        return model_class(model_class.config_class(**sizes | changes)).eval()

    return build


@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "names"),
    [
        ("GPT2LMHeadModel", "parallel distributed"),
        ("T5ForConditionalGeneration", "parallel"),
        ("BertForTokenClassification", "parallel forward"),
        ("BertModel", "distributed partial"),
    ],
)
def test_a_wrapped_transformers_model_is_judged_as_the_bare_one(small, wrap, class_name, names):
    ids = {"decoder_start_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    model = small(class_name, **ids, num_decoder_layers=1, d_ff=16, d_kv=8)
    bare, wrapped = (
        redkey.check(redkey.from_transformers(given, max_length=12), profile="quick")
        for given in (model, wrap(model, names))
    )
    assert wrapped.ok
    assert [r.verdict for r in wrapped.results] == [r.verdict for r in bare.results]


@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "BertForTokenClassification"])
@pytest.mark.parametrize("names", ["", "parallel compile"])
def test_a_fault_in_the_wrapper_of_a_transformers_model_is_found(
    torch, small, wrap, class_name, names
):
    class DropsTheMask(torch.nn.Module):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **others):
            return self.base(input_ids=input_ids, **others)

    faulty = DropsTheMask().eval()
    faulty.base = small(class_name)
    subject = redkey.from_transformers(wrap(faulty, names), max_length=8)
    with torch.compiler.set_stance("force_eager"):  # tracing it for each shape takes a minute
        assert result(subject, "padding.unread").verdict == "fail"


@pytest.mark.peer
@pytest.mark.slow
def test_what_from_transformers_can_not_call_is_refused(torch, small):
    with pytest.raises(redkey.UsageError, match="takes a transformers model"):
        redkey.from_transformers(torch.nn.Sequential(small("BertModel")))
    with pytest.raises(redkey.UsageError, match="base_model"):
        redkey.from_transformers(torch.nn.DataParallel(small("GPT2ForSequenceClassification")))


@pytest.mark.peer
@pytest.mark.slow
def test_padding_that_the_adapter_declares_is_not_warned_of(small):
    maskless = small("FNetModel")
    assert cautions(redkey.from_transformers(maskless)) == []
    assert cautions(redkey.from_transformers(maskless, padding="right"))


def test_a_masker_that_can_not_be_told_of_padding_is_warned_of():
    masker = redkey.Masker(lambda ids: (ids, ids), vocab_size=9, mask_id=0, padding="left")
    with pytest.warns(Caution, match="Let `mask` take a `keep`"):
        redkey.check(masker, claims="mlm.output", profile="quick")
