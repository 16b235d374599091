import copy
import functools
import io
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import convops
from convops.testing.compare import assert_near


def runs_on_convops(layer, x):
    return bool(convops.explain(layer, x).steps)


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, padding="same", groups=4),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.Flatten(2),
        nn.Conv1d(2, 2, 3),
    )


def assert_same_step(model, stock, x):
    for m in (model, stock):
        m.zero_grad()
        m(x).square().sum().backward()
    assert_near(model(x), stock(x))
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


class Configured(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 3)


class Activated(nn.Conv1d):
    """Its attribute has the name of one of our options."""

    def __init__(self):
        super().__init__(2, 2, 3)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(F.pad(x, (2, 0))))


class Trimmed(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x)[..., :-1]


class Scaled(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


class Direct(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, -self.weight)


def test_only_the_classes_change_and_revert_restores_them():
    model, x = small_model(), torch.randn(2, 3, 6, 5)
    stock, parameters = copy.deepcopy(model), list(model.parameters())
    attributes = [dict(vars(layer)) for layer in model]
    report = convops.convert(model)
    assert list(report.converted) == ["0", "2", "3", "5"] and not report.skipped
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [vars(layer) for layer in model] == attributes
    assert all(isinstance(ours, type(theirs)) for ours, theirs in zip(model, stock, strict=True))
    assert isinstance(model[0], convops.nn.Conv2d)
    assert sum(step.phase == "forward" for step in convops.explain(model, x).steps) == 4
    assert_same_step(model, stock, x)
    convops.convert(model)
    convops.revert(model)
    assert [type(layer) for layer in model] == [type(layer) for layer in stock]
    assert not runs_on_convops(model, x)


def test_ties_and_hooks_are_kept():
    model, calls = nn.Sequential(nn.Conv1d(2, 2, 3), nn.ConvTranspose1d(2, 2, 3)), []
    model[1].weight = model[0].weight
    stock = copy.deepcopy(model)
    model[0].register_forward_pre_hook(lambda *_: calls.append("before"))
    model[1].register_forward_hook(lambda *_: calls.append("after"))
    model[1].register_full_backward_hook(lambda *_: calls.append("backward"))
    convops.convert(model)
    assert_same_step(model, stock, torch.randn(1, 2, 8))
    assert model[1].weight is model[0].weight
    assert calls[:3] == ["before", "after", "backward"]


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("revert_first", [False, True])
def test_parametrizations_come_and_go_in_any_order(convert_first, revert_first):
    layer, x = nn.Conv1d(2, 4, 3), torch.randn(1, 2, 8)
    stock = parametrizations.weight_norm(copy.deepcopy(layer))
    steps = [parametrizations.weight_norm, convops.convert]
    for step in steps[::-1] if convert_first else steps:
        step(layer)
    assert layer.state_dict().keys() == stock.state_dict().keys()
    assert runs_on_convops(layer, x) and runs_on_convops(copy.deepcopy(layer), x)
    assert_same_step(layer, stock, x)
    if revert_first:
        convops.revert(layer)
        assert_same_step(layer, stock, x)
    parametrize.remove_parametrizations(layer, "weight")
    assert runs_on_convops(layer, x) != revert_first
    convops.revert(layer)
    assert type(layer) is nn.Conv1d
    assert_near(layer(x), stock(x))


def test_converting_a_parametrized_layer_leaves_its_copy_alone():
    layer, x = parametrizations.weight_norm(nn.Conv1d(2, 4, 3)), torch.randn(1, 2, 8)
    twin = copy.deepcopy(layer)
    convops.convert(layer)
    assert runs_on_convops(layer, x) and not runs_on_convops(twin, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_as_a_hook_is_kept():
    layer = nn.Conv1d(2, 4, 3)
    stock = nn.utils.weight_norm(copy.deepcopy(layer))
    assert convops.convert(nn.utils.weight_norm(layer)).converted
    assert_same_step(layer, stock, torch.randn(1, 2, 8))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("keep_layout", [False, True])
def test_a_copy_is_converted_too(duplicate, keep_layout):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 3), Activated()), torch.randn(1, 9, 2).mT
    convops.convert(model, keep_layout=keep_layout)
    twin = duplicate(model)
    assert [type(layer) for layer in twin] == [type(layer) for layer in model]
    assert torch.equal(twin(x), model(x))
    convops.revert(twin)
    assert [type(layer) for layer in twin] == [nn.Conv1d, Activated]


def test_pickles_name_one_function_of_ours_which_later_releases_must_keep():
    layer = nn.Conv1d(2, 2, 3)
    convops.convert(layer)
    named = {arg for op, arg, _ in pickletools.genops(pickle.dumps(layer, 2)) if op.name == "GLOBAL"}
    assert {name for name in named if "convops" in name} == {"convops.conversion _unpickle"}
    first_release = b"cconvops.conversion\n_unpickle\n(ctorch.nn.modules.conv\nConv1d\nI00\ntR."
    assert type(pickle.loads(first_release)) is type(layer)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, x = small_model(), torch.randn(2, 3, 6, 5, requires_grad=True)
    stock = copy.deepcopy(model)
    convops.convert(model)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    stock(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


def test_a_converted_model_compiles_and_traces_whole():
    model, x = small_model(), torch.randn(2, 3, 6, 5)
    stock = copy.deepcopy(model)
    convops.convert(model)
    assert_same_step(torch.compile(model, fullgraph=True, backend="aot_eager"), stock, x)
    assert_near(torch.fx.symbolic_trace(model)(x), stock(x))


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.ConvTranspose1d])
def test_1d_outputs_are_contiguous_unless_the_layout_is_kept(cls):
    layer, x = cls(4, 4, 3), torch.randn(2, 9, 4).mT
    convops.convert(layer)
    assert layer(x).is_contiguous()
    convops.convert(layer, keep_layout=True)
    assert layer(x).mT.is_contiguous()


@pytest.mark.parametrize("make", [Configured, Activated, lambda: Trimmed(2, 2, 3), lambda: Scaled(2, 2, 3)])
def test_a_subclass_that_leaves_the_convolution_to_torch_is_converted(make):
    layer, x = make(), torch.randn(1, 2, 8)
    stock = copy.deepcopy(layer)
    assert convops.convert(layer).converted
    assert isinstance(layer, type(stock)) and runs_on_convops(layer, x)
    assert_same_step(layer, stock, x)


def test_the_report_gives_a_reason_for_each_layer_left_alone():
    class HomeMade(nn.Module):
        kernel_size, groups, weight = 3, 1, torch.ones(1, 1, 3)

    patched = nn.Conv1d(2, 2, 3)
    patched.forward = lambda x: x
    layers = {
        "plain": nn.Conv3d(2, 2, 3),
        "direct": Direct(2, 2, 3),
        "lazy": nn.LazyConv2d(2, 3),
        "patched": patched,
        "ours": convops.nn.CausalConv1d(2, 3),
        "homemade": HomeMade(),
        "pool": nn.MaxPool1d(2),
    }
    model, classes = nn.ModuleDict(layers), [type(layer) for layer in layers.values()]
    assert str(convops.convert(model)).splitlines() == [
        "1 converted, 5 skipped",
        "  converted  plain     Conv3d",
        "  skipped    direct    Direct has a forward of its own, for which there is no adapter",
        "  skipped    lazy      it is lazy: run the model once, then convert it",
        "  skipped    patched   its forward was replaced on the instance",
        "  skipped    ours      it is a convops layer already",
        "  skipped    homemade  it is not a subclass of a torch.nn convolution",
    ]
    convops.revert(model)
    assert [type(layer) for layer in layers.values()] == classes


@pytest.mark.parametrize("function", [convops.convert, convops.revert])
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match=r"model is a OrderedDict, but must be a torch\.nn\.Module"):
        function(small_model().state_dict())


def test_a_bare_import_reaches_the_layers_and_loads_no_model_library():
    code = (
        "import convops, sys; convops.convert(convops.nn.Conv1d(1, 1, 1)); convops.compat.causal_conv1d;"
        "convops.compat.flashfftconv; convops.compat.transformers;"
        "assert not {'timm', 'transformers', 'kernels', 'triton', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def mixed_model():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.LazyConv2d(2, 1))


def test_faster_leaves_narrow_dense_layers_stock():
    model = mixed_model()
    convops.convert(model)
    report = convops.convert(model, layers="faster")
    assert list(report.converted) == ["1"] and "no faster kernel" in report.skipped["0"]
    assert type(model[0]) is nn.Conv2d and isinstance(model[1], convops.nn.Conv2d)


@pytest.mark.parametrize(
    "layer, is_faster",
    [
        (nn.Conv2d(128, 128, 3, groups=32), True),
        (nn.Conv2d(16, 16, 3, groups=2), False),
        (nn.Conv2d(64, 64, 3), True),
        (nn.Conv1d(64, 64, 7, dilation=3), True),
        (nn.ConvTranspose1d(128, 64, 16, 8), True),
        (nn.Conv2d(64, 64, 1), False),
        (nn.Conv2d(3, 192, 16, 16), True),
    ],
    ids=str,
)
def test_faster_takes_what_a_family_of_ours_would(layer, is_faster):
    assert bool(convops.convert(layer, layers="faster").converted) == is_faster


def test_choosing_the_faster_layers_runs_no_parametrization():
    layer = parametrizations.spectral_norm(nn.Conv2d(8, 8, 3, groups=8), n_power_iterations=1)
    before = copy.deepcopy(layer.state_dict())
    assert convops.convert(layer, layers="faster").converted
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_function_chooses_among_the_layers_that_can_be_converted():
    model, asked = mixed_model(), {}
    report = convops.convert(model, layers=lambda name, layer: asked.setdefault(name, layer).groups == 1)
    assert asked == {"0": model[0], "1": model[1]}
    assert list(report.converted) == ["0"] and "did not choose it" in report.skipped["1"]
    assert isinstance(model[0], convops.nn.Conv2d) and type(model[1]) is nn.Conv2d


def test_a_function_that_raises_leaves_the_model_as_it_was():
    model = mixed_model()
    with pytest.raises(KeyError):
        convops.convert(model, layers=lambda name, _: {"0": True}[name])
    assert type(model[0]) is nn.Conv2d


@pytest.mark.parametrize("layers", ["fast", None, ["0"], True, nn.Conv2d])
def test_any_other_choice_of_layers_is_refused(layers):
    with pytest.raises((ValueError, TypeError), match='must be "all", "faster" or a function of'):
        convops.convert(mixed_model(), layers=layers)


@pytest.mark.parametrize("make", [nn.Conv2d, nn.ConvTranspose2d, lambda *sizes: Configured()])
def test_an_activation_set_on_a_converted_layer_is_applied(make):
    layer = make(2, 2, 3)
    stock, x = copy.deepcopy(layer), torch.randn(1, 2, *[5] * len(layer.kernel_size))
    convops.convert(layer)
    for _ in range(3):
        layer(x)
    layer.activation = None
    layer.activation, layer.negative_slope = "leaky_relu", 0.3
    convops.convert(layer)
    for twin in (layer, saved_and_loaded(layer), torch.compile(layer, backend="eager", fullgraph=True)):
        assert_near(twin(x), F.leaky_relu(stock(x), 0.3))
    with pytest.raises(ValueError, match="activation 'mish' is not one of"):
        layer.activation = "mish"
    with pytest.raises(RuntimeError, match="set its activation to None"):
        convops.revert(layer)
    del layer.activation
    assert_near(layer(x), stock(x))
    layer.activation = "relu"
    layer.activation = None
    assert_near(layer(x), stock(x))
    convops.revert(layer)
    assert not hasattr(layer, "activation")


def test_an_activation_that_the_model_keeps_on_a_layer_stays_the_models():
    layer, x = nn.Conv1d(2, 2, 3), torch.randn(1, 2, 8)
    layer.activation = "relu"
    stock = copy.deepcopy(layer)
    convops.convert(layer)
    layer.activation = "tanh"
    assert_near(layer(x), stock(x))


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("cls", "holder", "name"),
    [
        (nn.Conv1d, nn.Conv1d, "forward"),
        (nn.Conv1d, nn.Conv1d, "_conv_forward"),
        (nn.Conv1d, F, "conv1d"),
        (nn.ConvTranspose1d, nn.ConvTranspose1d, "forward"),
        (nn.ConvTranspose1d, F, "conv_transpose1d"),
    ],
)
def test_a_patch_of_torchs_own_layer_is_kept(monkeypatch, cls, holder, name, is_early):
    layer, x = cls(2, 2, 3), torch.randn(1, 2, 8)
    expected = layer(x)
    if is_early:
        monkeypatch.setattr(holder, name, doubled(getattr(holder, name)))
    report = convops.convert(layer)
    if not is_early:
        for _ in range(3):
            layer(x)
        monkeypatch.setattr(holder, name, doubled(getattr(holder, name)))
    assert_near(layer(x), 2 * expected)
    assert report.skipped[""].endswith(f".{name} is patched") if is_early else report.converted


def test_calling_a_converted_layers_type_builds_a_converted_layer():
    class Named(nn.Conv1d):
        def __init__(self):
            super().__init__(2, 2, 3)
            self.activation = "relu"  # for its parent to read

    convops.convert(layer := Named())
    made, x = type(layer)(), torch.randn(1, 2, 8)
    assert type(made) is type(layer) and vars(made).keys() == vars(layer).keys()
    assert_near(made(x), F.conv1d(x, made.weight, made.bias))
