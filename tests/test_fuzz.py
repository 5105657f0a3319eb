from support import IS_V1, ROOT, python, succeeded


def test_no_data_name_step_or_bucket_count_raises_aborts_or_hangs(log):
    process = succeeded(python(ROOT / "tests" / "fuzz.py", log.path))
    assert IS_V1 or int(process.stdout.split()[0]) > 100
