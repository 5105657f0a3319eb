"""The speeds that we hold ourselves to on the CPU, as a rival's time over ours."""

import re

K = 1 << 10
M = 1 << 20
HISTOGRAM = {
    "eager": {K: 10, M: 15, 16 * M: 20},
    "function": {K: 1, M: 15, 16 * M: 20},
    "session": {K: 0.5, M: 4, 16 * M: 4},
}
HISTOGRAM_V1 = {"session": {K: 0.5, M: 1 / 1.3, 16 * M: 1 / 1.3}}
LIBRARIES = {M: 1.2, 16 * M: 1}
# fmt: off
CASES = [  # the section, a pattern for its cases, the rival, what is compared, and the floor
    ("small_calls", "(?!scalar, tf.function)", "stock", "ms", 0.9),
    ("small_calls", "scalar, tf.function", "stock", "ms", 1),
    ("first_epoch", "", "stock", "ms", 1),
    ("many", "tracing .* scalars", "stock", "ms", 1 / 1.5),
    ("many", "tracing .* histograms", "stock", "ms", 2),
    ("many", "calling .* scalars", "stock", "ms", 1 / 2),
    ("many", "calling .* histograms", "as one tensor", "ms", 1 / 2),
    ("many", "calling and flushing", "bare writes", "ms", 1 / 4),
    ("training", ".* every 1$", "no logging", "ms", 1 / 1.08),
    ("training", ".* every 100$", "no logging", "ms", 1 / 1.01),
    ("watch", "", "unwatched", "ms", 1 / 1.03),
    ("watch", "", "unwatched", "first_ms", 1 / 2),
    ("keras_calls", ".*(evaluate|predict)", "unwatched", "ms", 1 / 1.03),
    ("saves", "", "stock", "ms", 1 / 1.5),
]
# fmt: on


def check(results):
    found = []

    def compare(name, floor, section, rival="stock", key="ms", **case):
        times = {
            row["contender"]: row.get(key)
            for row in results.get(section, ())
            if all(row[field] == value for field, value in {"device": "cpu", **case}.items())
        }
        if times.get(rival) and times.get("safesummary"):
            ratio = times[rival] / times["safesummary"]
            name = f"{name}; beside {rival}"
            found.append({"case": name, "ratio": ratio, "floor": floor, "met": ratio >= floor})

    is_v1 = results["machine"]["tensorflow"].startswith("1.")
    for mode, floors in (HISTOGRAM_V1 if is_v1 else HISTOGRAM).items():
        for size, floor in floors.items():
            name = f"histogram, {mode}, {label(size)}"
            case = {"mode": mode, "size": size, "dtype": "float32", "content": "clean"}
            compare(name, floor, "per_call", **case)
            for rival in ("fast-histogram", "boost-histogram") if size in LIBRARIES else ():
                compare(name, LIBRARIES[size], "per_call", rival, **case)
    for section, pattern, rival, key, floor in CASES:
        for case in dict.fromkeys(row["case"] for row in results.get(section, ())):
            if re.match(pattern, case):
                name = case + ", first call" * (key == "first_ms")
                compare(name, floor, section, rival, key, case=case)
    return found


def label(size):
    return f"{size // M}M" if size >= M else f"{size // K}K"
