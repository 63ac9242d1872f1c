import pytest

from testbed.local_job import virtualflow


@pytest.mark.slow
def test_the_demo_shows_equal_digests_from_any_folder(tmp_path):
    result = virtualflow("demo", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    digests = [line.split()[-1] for line in result.stdout.splitlines() if line.startswith(("one worker:", "elastic:"))]
    assert len(digests) == 2 and digests[0] == digests[1] and len(digests[0]) == 64
    assert "was killed by SIGKILL" in result.stderr
    assert not list(tmp_path.iterdir())
