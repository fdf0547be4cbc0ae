def describe_table(path: str, head: bytes, whole: bool, has_pandas: bool) -> tuple[int, list[str]]:
    return 0, []
