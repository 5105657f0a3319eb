from pages import ROOT
from support import IS_V1, python, succeeded


def test_no_data_name_step_or_bucket_count_raises_aborts_or_hangs(log):
    process = succeeded(python(ROOT / "tests" / "programs" / "fuzz.py", log.path))
    assert IS_V1 or int(process.stdout.split()[0]) > 100
