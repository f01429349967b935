"""Each test here fails once Hydra no longer needs a workaround of vrdzoo.cli.hydra_workarounds."""

import inspect
import os
import subprocess
import sys
from argparse import ArgumentParser

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from vrdzoo.cli import hydra_workarounds


@pytest.fixture
def failing_application(tmp_path, monkeypatch):
    """A Hydra application that raises KeyError with its setting `value`."""

    @hydra.main(config_path=str(tmp_path), version_base="1.3")
    def application(config):
        raise KeyError(config.get("value"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    arguments = ["application", "+value=7", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    with hydra_workarounds.isolate_hydra_state(), hydra_workarounds.set_process_arguments(arguments):
        yield application


def test_hydra_main_reads_its_arguments_only_from_sys_argv(failing_application):
    assert list(inspect.signature(hydra.main).parameters) == ["config_path", "config_name", "version_base"]
    assert list(inspect.signature(failing_application, follow_wrapped=False).parameters) == [
        "cfg_passthrough"
    ]
    with (
        hydra_workarounds.skip_argparse_help_check(),
        hydra_workarounds.propagate_exceptions(),
        pytest.raises(KeyError, match="7"),
    ):
        failing_application()


def test_hydra_main_exits_instead_of_raising(failing_application):
    with hydra_workarounds.skip_argparse_help_check(), pytest.raises(SystemExit):
        failing_application()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="argparse validates help texts from Python 3.14")
def test_argparse_rejects_hydras_help_text(failing_application):
    with pytest.raises(ValueError, match="badly formed help string"):
        failing_application()


def test_hydra_cannot_be_initialized_twice():
    with hydra.initialize(version_base="1.3"):
        with pytest.raises(ValueError, match="already initialized"):
            hydra.initialize(version_base="1.3")
        outer_hydra = GlobalHydra.instance().hydra
        with hydra_workarounds.isolate_hydra_state():
            hydra.initialize(version_base="1.3")
            HydraConfig.instance().set_config(hydra.compose(return_hydra_config=True))
        assert GlobalHydra.instance().hydra is outer_hydra
        assert not HydraConfig.initialized()


def test_command_restores_the_process_state(vrdzoo):
    def get_state():
        return list(sys.argv), os.environ.get("HYDRA_FULL_ERROR"), vars(ArgumentParser).get("_check_help")

    initial_state = get_state()
    assert "name: lpga" in vrdzoo("train", "--cfg", "job")
    assert get_state() == initial_state


def test_importing_the_command_line_patches_nothing():
    code = (
        "import sys, vrdzoo.cli.dispatch\n"
        "from hydra.core.config_store import ConfigStore\n"
        "assert not hasattr(ConfigStore, '__deepcopy__') and 'unittest.mock' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
