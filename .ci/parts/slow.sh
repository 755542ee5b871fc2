# The tests that a plain pytest leaves out.
need_packages dataset-fashion-mnist
need_extension
"$tools/pytest" -q "${side_by_side[@]}" --slow -m slow
