from benchmarks.common import Bench, Row


def shares(bench: Bench) -> list[Row]:
    return []
