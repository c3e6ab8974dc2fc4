from tests.cli.commands import shardwise


def assert_check_passes(cwd, script, *arguments, steps=3):
    result = shardwise("check", script, *arguments, cwd=cwd, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"2 ranks agree with one, up to rounding, in {steps} steps" in result.stdout
    return result
