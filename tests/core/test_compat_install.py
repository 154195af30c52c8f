"""`fa_core.compat.install()`: which names it answers to, and what it leaves alone."""

import importlib
import sys
from importlib import metadata

import pytest

import fa_core
from fa_core.compat import fa2, fa2_passes, fa3, fa3_passes, fa4, padding, rotary_layer


def forget_flash_attn():
    names = [name for name in sys.modules if name.startswith("flash_attn")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture(autouse=True)
def site(monkeypatch, tmp_path):
    """The only folder with packages, since the machine may have a real FlashAttention."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    before = forget_flash_attn()
    yield tmp_path
    forget_flash_attn()
    sys.modules.update(before)


@pytest.mark.parametrize(
    ("module", "name", "ours"),
    [
        ("flash_attn", "flash_attn_func", fa2),
        ("flash_attn.flash_attn_interface", "flash_attn_varlen_qkvpacked_func", fa2),
        ("flash_attn.flash_attn_interface", "_flash_attn_varlen_forward", fa2_passes),
        ("flash_attn.flash_attn_interface", "_wrapped_flash_attn_backward", fa2_passes),
        ("flash_attn.bert_padding", "index_first_axis", padding),
        ("flash_attn.layers.rotary", "RotaryEmbedding", rotary_layer),
        ("flash_attn.ops.triton.rotary", "apply_rotary", rotary_layer),
        ("flash_attn_interface", "flash_attn_func", fa3),
        ("flash_attn_3.flash_attn_interface", "_flash_attn_forward", fa3_passes),
        ("flash_attn.cute", "flash_attn_func", fa4),
    ],
)
def test_an_import_is_ours_only_afterwards(module, name, ours):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(module)
    fa_core.compat.install()
    assert getattr(importlib.import_module(module), name) is getattr(ours, name)


def test_versions_and_metadata():
    fa_core.compat.install()
    import flash_attn

    fa_core.compat.install()
    assert flash_attn.__version__ == metadata.version("flash_attn") == "2.8.4"
    assert flash_attn.flash_attn_interface.flash_attn_func is fa2.flash_attn_func
    assert metadata.packages_distributions() == {
        "flash_attn": ["flash-attn", "flash-attn-4"],
        "flash_attn_interface": ["flash-attn-3"],
        "flash_attn_3": ["flash-attn-3"],
    }
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.losses"):
        importlib.import_module("flash_attn.losses")


@pytest.mark.parametrize("file", ["flash_attn/__init__.py", "flash_attn/cute/__init__.py"])
def test_an_installation_is_hidden_only_on_request(site, file):
    (site / file).parent.mkdir(parents=True)
    (site / file).write_text("raise AssertionError('the real one')")
    importlib.invalidate_caches()
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match=f"installed at {site}.*shadow=True"):
        fa_core.compat.install()
    with pytest.raises(TypeError, match="shadow must be a bool"):
        fa_core.compat.install(shadow="no")
    assert sys.meta_path == finders
    fa_core.compat.install(shadow=True)
    assert importlib.import_module("flash_attn.cute").flash_attn_func is fa4.flash_attn_func


def test_an_imported_installation_is_never_replaced(site):
    (site / "flash_attn_interface.py").touch()
    importlib.invalidate_caches()
    importlib.import_module("flash_attn_interface")
    with pytest.raises(RuntimeError, match="flash_attn_interface is already imported"):
        fa_core.compat.install(shadow=True)
