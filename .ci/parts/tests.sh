# The README's test command and the ci tier, with every extra at hand and C warnings as errors.
left_to_cuda_part=--ignore=tests/cuda/test_nvrtc.py
MINIDNN_BUILD=strict PYTEST_ADDOPTS="-q --ci $left_to_cuda_part" bash -c "$test_command"
for command in "$main_command" "$test_command"; do
    grep -qF "$command" README.md || { echo "README.md no longer gives: $command" && exit 1; }
done
