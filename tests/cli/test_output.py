import os
import subprocess
import sys


def test_a_character_that_the_locale_lacks_is_escaped(tmp_path):
    environment = os.environ | {"SPARKGAP_HOME": str(tmp_path), "PYTHONIOENCODING": "ascii"}
    argv = [sys.executable, "-m", "sparkgap", "recipes", "starter", "--set", "served_name=café"]
    assert rb"caf\xe9" in subprocess.run(argv, env=environment, capture_output=True, check=True).stdout
