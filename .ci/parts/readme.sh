# The README's two commands as a newcomer runs them: no extras, so some tests are skipped.
unset MINIDNN_FORBID_SKIPS MKL_NUM_THREADS OPENBLAS_NUM_THREADS
enter_copy
bash -c "$main_command"
PYTEST_ADDOPTS=-q bash -c "$test_command"
