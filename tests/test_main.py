"""`python -m jax_flash`."""

import re
import runpy
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jax_flash
from jax_flash import __main__ as command
from jax_flash.cuda.device import Target

NVIDIA = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version="cuda 13000"))


@pytest.mark.filterwarnings("ignore:'jax_flash.__main__' found in sys.modules")
def test_it_reports_checks_and_times(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jax_flash"])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_module("jax_flash", run_name="__main__")
    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert str(command.cache_folder()) in output
    assert jax.devices()[0].device_kind in output
    backend = "XLA path" if jax.default_backend() == "cpu" else "CUDA kernels"
    assert re.search(f"Backend +{backend}.*because", output)
    assert ": passed\n" in output
    times = [float(time) for time in re.findall(r"(\S+) ms", output)]
    assert len(times) >= 4 and min(times) > 0


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_result_fails_it(monkeypatch, capsys, factor):
    monkeypatch.setattr(jax_flash, "reference_attention", lambda *qkv, **_: sum(qkv))
    monkeypatch.setattr(
        jax_flash, "attention", lambda q, k, v, **_: q + k + jnp.multiply(v, factor)
    )
    assert command.main([]) == 1
    output = capsys.readouterr().out
    assert "FAILED" in output and " ms" not in output


@pytest.mark.parametrize(
    "gpu, expected",
    [
        (Target("sm_90a", 132, 227 * 1024), r"CUDA kernels \(wgmma and mma.sync\).*sm_90a"),
        (Target("sm_86", 84, 99 * 1024), r"CUDA kernels \(mma.sync\).*sm_86.*99 KB"),
        (Target("sm_75", 40, 48 * 1024), "XLA path, because .*Ampere.*sm_75"),
    ],
)
def test_it_names_the_backend_of_each_gpu(monkeypatch, gpu, expected):
    for name in command.SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("jax_flash.cuda.device._local", lambda: gpu)
    assert re.match(expected, command.choose_backend(NVIDIA)[0])


def test_a_bad_setting_is_named_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setenv("JAX_FLASH_ARCH", "hopper")
    choose_backend = command.choose_backend
    monkeypatch.setattr(command, "choose_backend", lambda _: choose_backend(NVIDIA))
    assert command.main([]) == 1
    output = capsys.readouterr()
    assert "JAX_FLASH_ARCH=hopper" in output.out
    assert output.err.startswith("error: JAX_FLASH_ARCH must be one of")
