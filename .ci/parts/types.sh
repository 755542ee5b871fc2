# mypy, strict, on the source alone.
"$tools/mypy"
