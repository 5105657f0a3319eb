"""The speeds that we hold ourselves to on the CPU, as stock's time over ours."""

K, M = 1 << 10, 1 << 20
HISTOGRAM = {
    "eager": {K: 10, M: 15, 16 * M: 20},
    "function": {K: 0.8, M: 15, 16 * M: 20},
    "session": {K: 0.5, M: 4, 16 * M: 4},
}
HISTOGRAM_V1 = {"session": {K: 0.5, M: 1 / 1.3, 16 * M: 1 / 1.3}}


def check(results):
    found = []

    def compare(name, floor, section, **case):
        times = {
            row["contender"]: row.get("ms")
            for row in results.get(section, ())
            if all(row[key] == value for key, value in {"device": "cpu", **case}.items())
        }
        if times.get("stock") and times.get("safesummary"):
            ratio = times["stock"] / times["safesummary"]
            found.append({"case": name, "ratio": ratio, "floor": floor, "met": ratio >= floor})

    is_v1 = results["machine"]["tensorflow"].startswith("1.")
    for mode, floors in (HISTOGRAM_V1 if is_v1 else HISTOGRAM).items():
        for size, floor in floors.items():
            case = {"mode": mode, "size": size, "dtype": "float32", "content": "clean"}
            compare(f"histogram, {mode}, {label(size)}", floor, "per_call", **case)
    for section, floor in (("small_calls", 0.9), ("first_epoch", 1)):
        for case in dict.fromkeys(row["case"] for row in results.get(section, ())):
            if case != "scalar, tf.function":
                compare(case, floor, section, case=case)
    return found


def label(size):
    return f"{size // M}M" if size >= M else f"{size // K}K"
