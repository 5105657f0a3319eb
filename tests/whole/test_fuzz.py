import pytest
from pages import ROOT
from support import IS_V1, python, succeeded


@pytest.mark.slow
def test_no_data_name_step_or_bucket_count_raises_aborts_or_hangs(log):
    process = succeeded(python("-m", "programs.fuzz", log.path, cwd=ROOT / "tests"))
    read_back, fetched = map(int, process.stdout.split())
    assert (IS_V1 or read_back > 100) and fetched > 10
