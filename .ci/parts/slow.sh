# The tests marked slow, but for those of c-long.
need_packages dataset-fashion-mnist
need_extension
"$tools/pytest" -q --slow -m slow "${c_export_tests[@]/#/--ignore=}"
