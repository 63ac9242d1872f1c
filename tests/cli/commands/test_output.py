from tests.cli.in_process import call


def test_output_names_a_file_that_is_in_the_way(tmp_path):
    (tmp_path / "file").touch()
    done = call("output", tmp_path, "-o", tmp_path / "file/inner")
    assert done.returncode == 2 and f"{tmp_path / 'file'} is a file" in done.stderr
