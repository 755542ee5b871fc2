# The README's test command and the ci tier, with every extra at hand and C warnings as errors.
left_to_other_parts="--ignore=tests/cuda/test_nvrtc.py ${c_export_tests[*]/#/--ignore=}"
MINIDNN_BUILD=strict PYTEST_ADDOPTS="-q --ci $left_to_other_parts" bash -c "$test_command"
for command in "$main_command" "$test_command"; do
    grep -qF "$command" README.md || { echo "README.md no longer gives: $command" && exit 1; }
done
