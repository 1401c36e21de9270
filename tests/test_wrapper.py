"""`wrap(backend)` can stand wherever the backend stood."""

import contextlib
import copy
import functools
import gc
import json
import pickle
import traceback
import weakref

import pytest
import torch
import wrapt
from support import REORDERED, ROOT, TORCH, Spy, check, python, reordered, since, tensors
from torch._dynamo.exc import BackendCompilerFailed

import compat.backend
from compat._dynamo.release import release_of
from compat.backend import wrap
from compat.errors import BackendError, CompatError, OptionError

SEEN = []


def plain(gm, example_inputs):
    SEEN.append([node.target for node in gm.graph.nodes if node.op == "placeholder"])
    return gm.forward


@wrap
def decorated(gm, example_inputs):
    """Its documentation."""
    return plain(gm, example_inputs)


class Compiler:
    @wrap
    def method(self, gm, example_inputs):
        self.called = True
        return plain(gm, example_inputs)

    @wrap(order="2.3", strict=True)
    def configured(self, gm, example_inputs):
        return plain(gm, example_inputs)

    def undecorated(self, gm, example_inputs):
        return plain(gm, example_inputs)

    @wrap
    @classmethod
    def over_classmethod(cls, gm, example_inputs):
        assert cls is Compiler
        return plain(gm, example_inputs)

    @classmethod
    @wrap
    def under_classmethod(cls, gm, example_inputs):
        assert cls is Compiler
        return plain(gm, example_inputs)

    @wrap
    @staticmethod
    def over_staticmethod(gm, example_inputs):
        return plain(gm, example_inputs)

    @staticmethod
    @wrap
    def under_staticmethod(gm, example_inputs):
        return plain(gm, example_inputs)


def through_compile(backend):
    return torch.compile(reordered, backend=backend)


def through_optimize(backend):
    return torch._dynamo.optimize(backend)(reordered)


entry = pytest.mark.parametrize("enter", [through_compile, through_optimize])


@entry
def test_the_reported_product_through_each_entry_point(enter, spy):
    def fn(x, y):
        return torch.matmul(x, y)

    x, y = torch.randn(2, 4), torch.randn(4, 8)
    compile_ = torch._dynamo.optimize(wrap(spy))
    if enter is through_compile:
        compile_ = torch.compile(backend=wrap(spy))
    assert torch.equal(compile_(fn)(x, y), x @ y)
    assert "def forward(self, L_x_ : torch.Tensor, L_y_ : torch.Tensor)" in spy.graphs[0].code
    assert [example.shape for example in spy.examples[0]] == [(2, 4), (4, 8)]


FORMS = {
    "function": lambda: wrap(plain),
    "lambda": lambda: wrap(lambda gm, inputs: plain(gm, inputs)),
    "partial": lambda: wrap(functools.partial(plain)),
    "import path": lambda: wrap(f"{__name__}:plain"),
    "decorated": lambda: decorated,
    "bound method": lambda: wrap(Compiler().undecorated),
    "unbound method": lambda: functools.partial(Compiler.method, Compiler()),
    "by keyword": lambda: lambda gm, inputs: wrap(plain)(example_inputs=inputs, gm=gm),
    "twice": lambda: wrap(wrap(plain)),
    "behind another": lambda: wrap(lambda gm, inputs: wrap(plain)(gm, inputs)),
    **{
        name: lambda name=name: getattr(Compiler(), name)
        for name in vars(Compiler)
        if name.endswith(("method", "configured"))
    },
}


@entry
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_backend(enter, form):
    SEEN.clear()
    args = tensors(3)
    assert torch.equal(enter(FORMS[form]())(*args), reordered(*args))
    assert SEEN == [REORDERED]


def test_a_method_is_bound_to_its_own_instance():
    first, second = Compiler(), Compiler()
    check(reordered, second.method, *tensors(3))
    assert second.called
    assert not hasattr(first, "called")
    assert first.method == first.method != second.method


@entry
def test_code_of_the_bare_backend_or_of_other_options_is_not_reused(enter, spy):
    for backend in (spy, wrap(spy), wrap(spy, order="signature")):
        enter(backend)(*tensors(3))
    assert len(spy.graphs) == 3
    assert spy.targets("placeholder", 1) == REORDERED
    assert spy.names == ["L_x_", "L_y_", "L_z_"]


@entry
def test_wrapping_again_does_not_compile_again(enter, spy):
    for _ in range(12):
        enter(wrap(spy))(*tensors(3))
    assert (len(spy.graphs), spy.calls) == (1, 12)


def test_a_wrapper_is_held_weakly():
    backend = Spy()
    wrapped, reference = wrap(backend), weakref.ref(backend)
    assert wrap(backend) is wrap(wrapped) is wrapped
    del backend, wrapped
    gc.collect()
    assert reference() is None


def test_outer_options_add_to_inner_ones(spy):
    assert wrap(wrap(spy, order="signature"), strict=True) is wrap(
        spy, order="signature", strict=True
    )


def test_dynamo_never_sees_a_proxy(spy):
    spy._torchdynamo_orig_callable = spy._torchdynamo_orig_backend = plain
    wrapped = wrap(spy)
    assert not isinstance(wrapped, (wrapt.ObjectProxy, Spy))
    assert wrapped != spy
    assert not [name for name in dir(wrapped) if name.startswith("_torchdynamo")]
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its documentation.")


@pytest.mark.slow
def test_getattr_and_pure_python_wrapt_do_not_crash(tmp_path):
    (tmp_path / "main.py").write_text("""
import torch
from compat.backend import wrap

class Forwarding:
    def __getattr__(self, name):
        raise AttributeError(name)
    def __call__(self, gm, example_inputs):
        return gm.forward

def fn(x, y):
    return torch.sub(x, y)

compiled = torch._dynamo.optimize(wrap(Forwarding()))(fn)
print([compiled(torch.tensor(5), torch.tensor(1)).item() for _ in range(3)])
""")
    assert python(tmp_path / "main.py", WRAPT_DISABLE_EXTENSIONS="1").strip() == "[4, 4, 4]"


def test_dynamos_hooks_are_forwarded():
    class Hooked(Spy):
        compiler_name, resets = "hooked", 0

        def reset(self):
            self.resets += 1

        def get_compiler_config(self):
            return {"level": 3}

        def _dynamo_backend_init(self):
            return "ready"

    backend = Hooked()
    wrapped = wrap(backend)
    check(reordered, wrapped, *tensors(3))
    torch._dynamo.reset()
    assert backend.resets == 1
    assert wrapped.compiler_name == "hooked"
    assert wrapped.get_compiler_config() == {"level": 3}
    assert wrapped._dynamo_backend_init() == "ready"
    assert not hasattr(wrap(Spy()), "reset")


@pytest.mark.parametrize("on_class", [False, True])
def test_a_backend_context_is_entered_as_for_the_bare_backend(on_class):
    entered = []

    @contextlib.contextmanager
    def context():
        entered.append(True)
        yield

    backend = type("WithContext", (Spy,), {})()
    if on_class:
        type(backend).backend_ctx_ctor = staticmethod(context)
    else:
        backend.backend_ctx_ctor = context
    through_optimize(backend)(*tensors(3))
    bare = len(entered)
    through_optimize(wrap(backend))(*tensors(3))
    assert len(entered) == 2 * bare
    assert bare or on_class


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("form", ["function", "decorated", "bound method", "method", "partial"])
def test_copies(duplicate, form):
    SEEN.clear()
    check(reordered, duplicate(FORMS[form]()), *tensors(3))
    assert SEEN == [REORDERED]


@pytest.mark.parametrize("name", ["eager", "aot_eager", "inductor"])
def test_named_backends_can_be_pickled_with_their_options(name):
    restored = pickle.loads(pickle.dumps(wrap(name, order="signature")))
    assert restored == wrap(name, order="signature") != wrap(name)


def test_registered_names_can_be_wrapped_and_imported(spy):
    torch._dynamo.register_backend(spy, name="spy_by_name")
    from compat.backend import spy_by_name

    assert spy_by_name is wrap("spy_by_name")
    check(reordered, spy_by_name, *tensors(3))
    assert spy.names == REORDERED


def test_a_wrapped_backend_can_be_registered():
    @torch._dynamo.register_backend
    @wrap
    def registered_after_wrapping(gm, example_inputs):
        return plain(gm, example_inputs)

    check(reordered, "registered_after_wrapping", *tensors(3))
    assert SEEN[-1] == REORDERED


@pytest.mark.slow
def test_entry_points(tmp_path):
    (tmp_path / "vendor.py").write_text("""
import torch
from compat.backend import wrap

def show(gm, example_inputs):
    print([node.target for node in gm.graph.nodes if node.op == "placeholder"])
    return gm.forward

wrapped = wrap(show)
""")
    (tmp_path / "eager_vendor.py").write_text("""
import torch._dynamo, vendor

@torch._dynamo.register_backend
def registers_itself(gm, example_inputs):
    return vendor.show(gm, example_inputs)
""")
    (info := tmp_path / "vendor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\nvendor = vendor:wrapped\n"
        "registers_itself = eager_vendor:registers_itself\n"
    )
    (tmp_path / "main.py").write_text("""
import torch
from compat.backend import registers_itself

def fn(x, y, z):
    kept = z
    return torch.sub(x, y) * kept

for backend in ("vendor", registers_itself):
    torch.compile(fn, backend=backend)(*torch.randn(3, 2))
""")
    assert python(tmp_path / "main.py").splitlines() == [str(REORDERED)] * 2


def test_keywords_arrive(spy):
    check(reordered, wrap(spy), *tensors(3), mode="fast")
    torch._dynamo.reset()  # 2.4 does not compile again for other options.
    check(reordered, wrap(spy), *tensors(3), options={"level": 2})
    check(reordered, functools.partial(wrap(spy), target="npu"), *tensors(3))
    assert spy.keywords == [{"mode": "fast"}, {"options": {"level": 2}}, {"target": "npu"}]


@pytest.mark.parametrize(
    ("backend", "options", "error", "message"),
    [
        (None, {}, BackendError, "None, which is not callable"),
        (3, {}, TypeError, "3, which is not callable"),
        ("math:pi", {}, BackendError, "not callable"),
        ("indutcor", {}, OptionError, "Did you mean 'inductor'"),
        ("", {}, OptionError, "Known: .*eager"),
        ("no_such_package:backend", {}, ValueError, "No module named 'no_such_package'"),
        ("math:backend", {}, OptionError, "no attribute 'backend'"),
        ("math:", {}, CompatError, "math"),
        (plain, {"order": 2.3}, OptionError, "order=2.3 .* '2.3', 'signature', 'native'"),
        (plain, {"weights": "module"}, OptionError, "weights='module' .* 'modules'"),
        (plain, {"floats": ["inputs"]}, OptionError, "floats="),
        (plain, {"strict": "no"}, OptionError, "strict='no'"),
        (plain, {"pins": 3}, CompatError, "named by its path"),
    ],
)
def test_bad_input_fails_at_wrap(backend, options, error, message):
    with pytest.raises(error, match=message):
        wrap(backend, **options)


def test_a_bad_option_fails_before_the_decorator_is_applied():
    with pytest.raises(OptionError):
        wrap(order="alphabetical")


def test_importing_an_unknown_name_suggests_near_ones():
    with pytest.raises(ImportError, match="Did you mean 'eager'"):
        from compat.backend import eagre  # noqa: F401
    assert not hasattr(compat.backend, "eagre")


def test_the_backends_exception_keeps_its_type_and_traceback():
    def failing(gm, example_inputs):
        raise KeyError("unsupported")

    with pytest.raises(BackendCompilerFailed) as caught:
        through_compile(wrap(failing))(*tensors(3))
    inner = caught.value.inner_exception
    assert type(inner) is KeyError
    assert traceback.extract_tb(inner.__traceback__)[-1].name == "failing"


def test_a_result_that_is_not_callable_fails_at_compile_time():
    backend, args = wrap(lambda gm, example_inputs: None), tensors(3)
    with pytest.raises(BackendCompilerFailed, match="returned None for reordered"):
        through_compile(backend)(*args)
    with torch._dynamo.config.patch(suppress_errors=True):
        check(reordered, backend, *args)


@pytest.mark.skipif(TORCH != (2, 3), reason="about torch 2.3")
def test_the_defaults_change_nothing_on_the_reference(spy):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    check(model, lambda gm, inputs: (SEEN.append(gm), wrap(spy)(gm, inputs))[1], *tensors(1))
    assert spy.graphs == [SEEN[-1]]


@since(4)
@pytest.mark.slow
def test_nothing_of_torchs_is_changed():
    assert python(ROOT / "tests" / "scripts" / "unchanged.py").strip() == "[]"


@since(5)
@pytest.mark.slow
def test_only_the_process_wide_state_that_the_manual_lists_is_written():
    changes = json.loads(python(ROOT / "tests" / "scripts" / "process_state.py"))
    assert changes == {
        "importing": [],
        "wrapping": ["allow_in_graph", "gc.callbacks"],
        "watching": [],
        "redirecting": ["bytecode hook", "sys.meta_path"],
    }
    section = (ROOT / "docs" / "api.md").read_text("utf-8").partition("## Process-wide state")[2]
    assert all(name in section for names in changes.values() for name in names)


@pytest.mark.parametrize(
    ("version", "is_reference", "numbers_calls"),
    [
        ("2.2.2", True, False),
        ("2.3.1.post100", True, False),
        ("2.4.0a0+git123", False, False),
        ("2.13.0+cpu", False, True),
        ("2.17.0.dev20270101", False, True),
        ("3.0.0", False, True),
        ("unknown", False, True),
    ],
)
def test_versions(version, is_reference, numbers_calls):
    release = release_of(version)
    assert (release.is_reference, release.numbers_calls) == (is_reference, numbers_calls)


def test_a_wrapper_that_the_first_release_pickled_still_works():
    """It is wrap("eager", order="signature", strict=True, pins="recordings/format-1.json")."""
    backend = pickle.loads((ROOT / "tests" / "stored" / "wrapper.pickle").read_bytes())
    pins = ROOT / "tests" / "recordings" / "format-1.json"
    assert backend == wrap("eager", order="signature", strict=True, pins=pins)
    with compat.watch() as report:
        check(reordered, backend, *tensors(3))
    positions = {row.path: row.backend_position for row in report.graphs[0].rows}
    assert (report.graphs[0].order, positions) == ("pinned", {"z": 0, "x": 1, "y": 2})


def test_a_wrapper_that_the_second_release_pickled_still_works():
    backend = pickle.loads((ROOT / "tests" / "stored" / "1.1.0" / "wrapper.pickle").read_bytes())
    pins = ROOT / "tests" / "recordings" / "format-2.json"
    assert backend == wrap("eager", sizes="tensors", strict=True, pins=pins)
    check(reordered, wrap(backend, accept="missing-input"), *tensors(3), dynamic=True)


def test_a_wrapper_that_the_fourth_release_pickled_still_works():
    backend = pickle.loads((ROOT / "tests" / "stored" / "1.3.0" / "wrapper.pickle").read_bytes())
    assert backend == wrap("eager", watch_weights=False, accept="no-backend")
    check(reordered, backend, *tensors(3))


def test_a_wrapper_that_the_third_release_pickled_still_works():
    backend = pickle.loads((ROOT / "tests" / "stored" / "1.2.0" / "wrapper.pickle").read_bytes())
    pins = ROOT / "tests" / "recordings" / "format-3.json"
    assert backend == wrap("eager", spell_out=True, accept="missing-input", pins=pins)
    check(reordered, backend, *tensors(3))


def test_a_wrapper_that_the_fifth_release_pickled_still_works():
    backend = pickle.loads((ROOT / "tests" / "stored" / "1.4.0" / "wrapper.pickle").read_bytes())
    assert backend == wrap("eager", reads_graph=False, isolate=False, accept="changing-weights")
    check(reordered, backend, *tensors(3))
