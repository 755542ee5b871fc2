# The tests marked slow.
need_packages dataset-fashion-mnist
need_extension
"$tools/pytest" -q --slow -m slow
