# The README's test command, with every extra at hand and C warnings as errors.
MINIDNN_BUILD=strict PYTEST_ADDOPTS="-q ${side_by_side[*]}" bash -c "$test_command"
for command in "$main_command" "$test_command"; do
    grep -qF "$command" README.md || { echo "README.md no longer gives: $command" && exit 1; }
done
