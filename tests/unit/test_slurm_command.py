"""What COMMAND and our own steps need from Slurm."""

import pytest

from slurm_scratch.slurm import command, job


def program(directory, name, text=""):
    (path := directory / name).write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_name_or_value_is_never_read_as_an_option_or_a_second_line():
    base = {"SLURM_JOB_ID": "7", "SLURM_EXPORT_ENV": "NONE"}
    env = command.environment({"ALL": "/a", "DATA": "/b\nprint c"}, base)
    assert (env["SLURM_EXPORT_ENV"], env["SLURM_SCRATCH_EXPORTS"]) == ("DATA,NONE", "7:export ALL=/a")


def test_swait_gets_a_warning_where_slurm_has_it(tmp_path, monkeypatch, capsys):
    def warns(*words):
        command.warn_of_swait(words)
        return "swait would never return" in capsys.readouterr().err

    monkeypatch.setenv("PATH", str(tmp_path))
    script = program(tmp_path, "steps", "srun --async a\nswait")
    assert not warns(script)
    program(tmp_path, "swait")
    assert warns("steps") and warns("bash", script) and warns("sh", "-c", "srun --async a; swait")
    assert not warns(program(tmp_path, "other", "wait # not swait"), str(tmp_path), "x" * 5000)


@pytest.mark.parametrize(("version", "expected"), [("22.05.8", ""), ("24.11.5", "no_vni")])
def test_slingshot_is_spared_only_by_a_slurm_that_knows_how(tmp_path, monkeypatch, version, expected):
    program(tmp_path, "srun", f"echo slurm {version}")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(job, "_SLINGSHOT", str(tmp_path))
    assert job.step_network() == expected


def test_slurms_commands_can_reach_auth_slurm_but_get_no_options():
    kept = job.client_env({"SLURM_SACK_SOCKET": "/run/sack", "SLURM_NTASKS": "9"})
    assert set(kept) == {"PATH", "SLURM_SACK_SOCKET"}
