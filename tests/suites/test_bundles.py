"""Regression bundles on a real model."""

import struct
import subprocess

import pytest
from conftest import DEWAR, run


@pytest.mark.slow
def test_a_bundle_repeats_and_catches_a_changed_quantization_and_a_faulty_kernel(smol, tmp_path):
    def compare(program, kind, *flags):
        command = [program, "check", "compare", tmp_path / "bundle", "--model", smol[kind], *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stdout[-700:])
        return done.returncode, done.stdout

    run(DEWAR, "check", "record", tmp_path / "bundle", "--model", smol["Q8_0"], "--threads", 1, "--draft", "off")
    assert compare(DEWAR, "Q8_0", "--threads", "2", "--draft", "lookup")[0] == 0
    status, said = compare(DEWAR, "Q4_0")
    assert status == 1 and "the model: quantization" in said

    # One term of the series in the kernels' exponential, as x86 stores it.
    sound, faulty = (struct.pack("<f", 1 / factorial) for factorial in (720, 700))
    assert sound in DEWAR.read_bytes()
    (tmp_path / "dewar").write_bytes(DEWAR.read_bytes().replace(sound, faulty))
    (tmp_path / "dewar").chmod(0o755)
    status, said = compare(tmp_path / "dewar", "Q8_0")
    assert status == 1 and "Changed   the engine" in said and "Changed   the model" not in said and ": token " in said
