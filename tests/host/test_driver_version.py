import pytest

from simplegemm.jit import runtime

check_driver = runtime.check_driver.__wrapped__


@pytest.fixture
def driver(monkeypatch, tmp_path):
    def install(cuda, version=None):
        monkeypatch.setattr(runtime, "driver_cuda", lambda: cuda)
        monkeypatch.setattr(runtime, "DRIVER_VERSION_FILE", tmp_path / "version")
        if version:
            runtime.DRIVER_VERSION_FILE.write_text(f"{version}\n")

    return install


def test_an_old_driver_is_refused_with_both_versions(driver):
    driver((12, 4))
    with pytest.raises(RuntimeError, match=r"575\.51\.03 or newer.* is for CUDA 12\.4"):
        check_driver()
    driver((12, 4), "550.54.15")
    with pytest.raises(RuntimeError, match=r"575\.51\.03 or newer.* is 550\.54\.15,"):
        check_driver()


def test_a_driver_that_may_work_unsupported_gives_a_warning(driver):
    driver((12, 8), "570.86.10")
    with pytest.warns(UserWarning, match=r"575\.51\.03 or newer.* is 570\.86\.10,"):
        check_driver()


@pytest.mark.parametrize("cuda, toolkit", [((12, 9), "cu12"), ((13, 0), "cu13"), (None, "cu13")])
def test_a_supported_driver_gets_the_newest_toolkit_that_it_runs(driver, recwarn, cuda, toolkit):
    driver(cuda)
    check_driver()
    if not runtime.toolkit().with_name(toolkit).exists():
        pytest.skip(f"the DSL is installed without {toolkit}")
    assert runtime.toolkit.__wrapped__().name == toolkit and not recwarn.list
