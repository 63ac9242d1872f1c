import os
import sys

import pytest

from testbed import processes

pytestmark = pytest.mark.skipif("VIRTUALFLOW_COLD_START" in os.environ, reason="it turns warm processes off")


def test_scripts_are_forked_whatever_variables_their_tests_give_them(tmp_path):
    """Nothing else fails if they start cold. The whole run only takes far longer."""
    (script := tmp_path / "script.py").write_text("import os, keras, virtualflow\nprint(os.environ['CONTROL'])")
    for name in "first", "second":
        with (tmp_path / name).open("w") as output:
            process = processes.start([sys.executable, script], output, output, env=os.environ | {"CONTROL": name})
            assert isinstance(process, processes.Fork) and process.wait(120) == 0
        assert (tmp_path / name).read_text().splitlines()[-1] == name
